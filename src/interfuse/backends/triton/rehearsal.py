"""Compiling the kernels of a sequence of ops side by side, where running it would compile them one after another."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module

import torch

THREADS = 6  # a block has up to four slow kernels, and small ones between them

_rehearsing = ContextVar("interfuse_rehearsal", default=False)


def is_rehearsing() -> bool:
    return not torch.compiler.is_compiling() and _rehearsing.get()


@contextmanager
def rehearsal(device: torch.device) -> Iterator[None]:
    """Inside it, a kernel's first launch only starts its compilation, so the results of ops mean nothing.

    A compilation that fails is left for the real launch to report.
    """
    with (
        ThreadPoolExecutor(THREADS, initializer=torch.cuda.set_device, initargs=(device,)) as pool,
        import_module("triton").AsyncCompileMode(pool, ignore_errors=True),
    ):
        token = _rehearsing.set(True)
        try:
            yield
        finally:
            _rehearsing.reset(token)
