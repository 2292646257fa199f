"""Corrections to Triton's interpreter, which is silently wrong in bf16: it truncates, and multiplies the raw bits."""

from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

TORCH_DTYPES = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
TORCH_DTYPES[tl.float8e4nv] = torch.float8_e4m3fn


def _convert_float(data, source, target, rounding_mode=None):
    raw = torch.from_numpy(np.ascontiguousarray(data).reshape(-1).view(np.uint8).copy())
    converted = raw.view(TORCH_DTYPES[source]).to(TORCH_DTYPES[target])
    return converted.view(torch.uint8).numpy().view(f"u{converted.element_size()}").reshape(data.shape)


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle(_convert_float(handle.data, tl.bfloat16, tl.float32).view(np.float32), tl.float32)


def _boolean(mask):
    """A compared scalar keeps its operands' dtype when it is broadcast, which Triton 3.9 refuses in a mask."""
    return interpreter.TensorHandle(np.asarray(mask.data, bool), tl.int1)


def _skip_wasted_work():
    """Over half of its time: overflow checks that it then drops, and patching the language again at each call."""
    executor, patched = interpreter.GridExecutor, {}
    launch, patch_language = executor.__call__, interpreter._patch_lang

    def launch_afresh(*args, **kwargs):
        patched.clear()
        launch(*args, **kwargs)

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    executor.__call__, interpreter._patch_lang = launch_afresh, patch_once
    interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)


def install():
    _skip_wasted_work()
    builder = interpreter.InterpreterBuilder
    dot, patch_tensor = builder.create_dot, interpreter._patch_lang_tensor
    load, store = builder.create_masked_load, builder.create_masked_store

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def masked_load(self, at, mask, *rest, **options):
        return load(self, at, _boolean(mask), *rest, **options)

    def masked_store(self, at, value, mask, *rest, **options):
        return store(self, at, value, _boolean(mask), *rest, **options)

    interpreter._convert_float = _convert_float
    interpreter._patch_lang_tensor = patch_tensor_and_index
    builder.create_masked_load, builder.create_masked_store = masked_load, masked_store
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest)
    builder.create_fma = lambda self, a, b, c: interpreter.TensorHandle(  # one rounding, as on a GPU
        (a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar
    )
