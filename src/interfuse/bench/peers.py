"""Other libraries' kernels for the op benchmarks. Each is given its operands in the form that it likes best."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace as Inputs
from typing import Any

import torch
from torch import Tensor

from interfuse.bench import formulas
from interfuse.bench.timing import Call

Peers = dict[str, Callable[[Inputs], Call]]

PACKAGES = {
    "comfy-kitchen": "comfy_kitchen",
    "unfused": "comfy_kitchen",
    "SGLang": "sglang",
    "FlashInfer": "flashinfer",
    "torch matmul": "torch",
}
DIFFERENT_JOB = "different job"  # set on a call whose result is not the case's, so that no error is reported for it


def installed(peer: str) -> bool:
    return find_spec(PACKAGES[peer]) is not None


def as_ours(peers: Peers) -> Peers:
    """The same calls, made to the modules of `interfuse.interop`."""
    modules = {"comfy-kitchen": "interfuse.interop.comfy_kitchen", "FlashInfer": "interfuse.interop.flashinfer"}
    return {f"as {name}": partial(peers[name], module=modules[name]) for name in peers.keys() & modules.keys()}  # type: ignore[call-arg]


def _sglang() -> Any:
    return import_module("sglang.kernels.ops.diffusion")


def _timed_only(call: Call) -> Call:
    setattr(call, DIFFERENT_JOB, True)
    return call


def as_matrices(i: Inputs) -> Tensor:
    return torch.stack((i.cos, -i.sin, i.sin, i.cos), -1).unflatten(-1, (2, 2))


def rms_rope(layout: str, pairing: str, rotary: int | None) -> Peers:
    suffix = "_split_half" if pairing == "half" else ""

    def stored(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if layout == "BHND" else x

    def kitchen(i: Inputs, module: str = "comfy_kitchen") -> Call:
        function = getattr(import_module(module), f"rms_rope{suffix}")
        arguments = stored(i.q), stored(i.k), stored(as_matrices(i)).contiguous(), i.q_weight, i.k_weight
        options = {"rot_dim": rotary} if rotary else {}
        return lambda: [stored(x) for x in function(*arguments, **options)]

    def unfused(i: Inputs) -> Call:
        """torch's RMSNorm with fp32 weights, then comfy-kitchen's RoPE."""
        function = getattr(import_module("comfy_kitchen"), f"apply_rope{suffix}")
        operands = (stored(i.q), i.q_weight.float()), (stored(i.k), i.k_weight.float())
        matrices = stored(as_matrices(i)).contiguous()
        return lambda: [stored(x) for x in function(*(formulas.head_norm(*pair) for pair in operands), matrices)]

    def sglang(i: Inputs) -> Call:
        """In place, on token-major copies."""
        function = _sglang().fused_inplace_qknorm_rope
        q, k = (x.flatten(0, 1).contiguous() for x in (i.q, i.k))
        weights = i.q_weight.to(q.dtype), i.k_weight.to(q.dtype)
        cache = torch.cat((i.cos, i.sin), -1)[0, :, 0]
        positions = torch.arange(len(q), device=q.device) % len(cache)
        return lambda: function(q, k, *weights, cache, positions, is_neox=pairing == "half") or (q, k)

    return {"comfy-kitchen": kitchen, "SGLang": sglang} | ({} if rotary else {"unfused": unfused})


def cached_rope(pairing: str, in_place: bool) -> Peers:
    def flashinfer(i: Inputs, module: str = "flashinfer.rope") -> Call:
        function = getattr(import_module(module), "apply_rope_with_cos_sin_cache" + ("_inplace" if in_place else ""))
        q, k = i.q[0].flatten(1), i.k[0].flatten(1)
        arguments = i.positions, q, k, i.q.shape[-1], i.cache, pairing == "half"
        return lambda: function(*arguments) or (q, k)

    return {"FlashInfer": flashinfer}


def adaln(op: str, split: int | None, rms: bool) -> Peers:
    def kitchen(i: Inputs, module: str = "comfy_kitchen") -> Call:
        """It has no segments and no norm weight, so it does less."""
        function = getattr(import_module(module), "rms_adaln" if rms else "adaln")
        scale, shift = i.scale[None, :1].contiguous(), i.shift[None, :1].contiguous()
        return _timed_only(lambda: function(i.x, scale, shift))

    def sglang_select(i: Inputs) -> Call:
        """LayerNorm only, and it also writes the gate out."""
        function = _sglang().fuse_layernorm_scale_shift_gate_select01_kernel
        index = (torch.arange(i.x.shape[1], device=i.x.device) >= (split or 0))[None].int()
        rows = [table[row : row + 1] for row in (0, 1) for table in (i.scale, i.shift, i.gate)]
        call = lambda: function(i.x, None, None, *rows, index, 1e-6)[0]  # noqa: E731
        return _timed_only(call) if rms else call

    def sglang_indexed(i: Inputs) -> Call:
        function = _sglang().indexed_gate_rmsnorm_scale_shift_
        x, branch = i.x[0], i.branch[0]
        return lambda: (x, function(x, i.gate, branch, i.weight, i.shift, i.scale, i.rows, 1e-6))

    if op == "adaln":
        return {"comfy-kitchen": kitchen} | ({} if split is None else {"SGLang": sglang_select})
    return {"SGLang": sglang_indexed} if op == "residual_adaln" and split is None and rms else {}


def quantizing(op: str, format: str, formula: Any, sglang_producer: Callable[[Inputs], Call] | None) -> Peers:
    """The fastest producer that a peer has, or else eager code, and then a peer's quantizer."""

    def kitchen(i: Inputs) -> Call:
        module = import_module("comfy_kitchen")
        produce = sglang_producer(i) if sglang_producer and installed("SGLang") else lambda: formula(i)

        def call() -> object:
            x = formulas.as_list(produce())[-1].flatten(0, -2)
            return module.quantize_nvfp4(x, i.tensor_scale) if format == "nvfp4" else module.quantize_int8_rowwise(x)

        return _timed_only(call)

    def sglang_swiglu(i: Inputs) -> Call:
        packed = torch.cat((i.x, i.up), -1)[None]
        return _timed_only(partial(_sglang().fused_packed_swiglu_fp8_rowwise, packed))

    if format in ("nvfp4", "int8"):
        return {"comfy-kitchen": kitchen}
    return {"SGLang": sglang_swiglu} if (op, format) == ("activation", "fp8") else {}


def matmul(format: str | None, activation: str | None) -> Peers:
    def torch_alone(i: Inputs) -> Call:
        """The product and nothing else: no activation, and for INT8 no scales."""
        if format not in ("fp8", "int8"):
            return _timed_only(partial(torch.mm, i.x, i.weight.T))
        (x, x_scales), (weight, scales) = (formulas.quantize_rows(t, format) for t in (i.x, i.weight))
        if format == "int8":
            return _timed_only(partial(torch._int_mm, x, weight.T))
        return _timed_only(
            partial(torch._scaled_mm, x, weight.T, x_scales, scales.T, out_dtype=i.x.dtype, use_fast_accum=True)
        )

    def kitchen(i: Inputs) -> Call:
        """It quantizes x itself."""
        return partial(import_module("comfy_kitchen").int8_linear, i.x, *formulas.quantize_rows(i.weight, "int8"))

    return {"torch matmul": torch_alone} | ({"comfy-kitchen": kitchen} if format == "int8" and not activation else {})
