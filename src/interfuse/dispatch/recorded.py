"""An op that is a sequence of others, which the CPU runs as one call.

With few tokens, the Python around a kernel takes longer than the kernel does.
"""

from importlib import import_module

import torch
from torch.compiler import is_compiling

from interfuse import backends
from interfuse.dispatch.op import Op, Options, backend_for, dispatch_modes
from interfuse.dispatch.plan import Tensors


def is_recording(device: torch.device) -> bool:
    """Whether a `RecordedOp` is any faster than its parts."""
    return not is_compiling() and not dispatch_modes() and backend_for(device) == "cpu"


class RecordedOp(Op):
    """Its composite form calls ops, which check their own arguments, and takes views."""

    def _backend_kernel(self, backend: str, tensors: Tensors, options: Options) -> backends.Kernel:
        if backend != "cpu":
            return backends.decline
        return import_module("interfuse.backends.cpu.recording").plan(self.composite, *tensors, *options)
