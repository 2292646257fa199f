"""A function that calls several ops, as the steps of one program."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from interfuse.backends import Kernel, cpu, decline
from interfuse.backends.cpu.program import Program


class _Recorder(TorchDispatchMode):
    """Ops become steps and are not run. Of torch's own, only views and allocations can be part of a program."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program, self.complete = program, True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        library, _, name = op.name().partition("::")
        if library == "interfuse":
            add_steps = import_module(f"{cpu.__name__}.{name}").add_steps
            self.complete = self.complete and add_steps(self.program, *args) is not NotImplemented
            return None
        result = op(*args, **(kwargs or {}))
        if "empty" in name:
            self.program.reserve(result)
        made = [t for t in tree_leaves(result) if isinstance(t, Tensor)]
        self.complete &= (op.is_view or "empty" in name) and all(t.numel() and self.program.holds(t) for t in made)
        return result


def plan(function: Callable[..., None], *arguments: Any) -> Kernel:
    """It is recorded on tensors like the given ones, whose memory is never touched."""
    program = Program(cpu.target())
    stand_ins = program.stand_ins(arguments, torch.device("cpu"))
    with _Recorder(program) as recorder:
        function(*stand_ins)
    return program.kernel() if recorder.complete else decline
