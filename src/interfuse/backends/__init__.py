"""Which back end serves which device.

A back end is a package with one module per op. Each module has `plan(*inputs, *outputs, *options)`, which is given
checked arguments and returns a `Kernel` for every later call with the same shapes, strides, dtypes and options.
An op with a composite form needs no module.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

Kernel = Callable[[Sequence[Any], Sequence[int]], object]
"""Fills an op's outputs, given its inputs and outputs and their addresses. An absent tensor is None, at address 0.

Only for an op with a composite form may it decline, by returning NotImplemented.
"""

# If set, each launch of a Triton kernel is handed to it, with its tensors and addresses.
INTERCEPTOR: ContextVar[Callable[..., None] | None] = ContextVar("interfuse_interceptor", default=None)

NAMES = ("triton", "cpu", "reference")  # in order of preference


def run_while_tracing[Function](function: Function) -> Function:
    """What torch.compiler.assume_constant_result does, without its second of imports."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def decline(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
    return NotImplemented


@cache
def why_unavailable(name: str, device: torch.device) -> str | None:
    """The reason that a back end cannot serve a device, or None if it can."""
    return import_module(f"{__name__}.{name}").why_unavailable(device)


def choose(device: torch.device, forced: str | None = None) -> str:
    """The best back end for a device. A forced one is returned or refused, never replaced."""
    if forced is None:
        # Triton's interpreter runs on the CPU, but only to debug kernels.
        usable = (name for name in NAMES if (name, device.type) != ("triton", "cpu"))
        return next(name for name in usable if why_unavailable(name, device) is None)
    if reason := why_unavailable(forced, device):
        raise RuntimeError(f"the {forced} back end was forced but cannot run on {device}: {reason}")
    return forced


def plan(name: str, op: str, *arguments: object) -> Kernel:
    module = f"{__name__}.{name}.{op}"
    return import_module(module).plan(*arguments) if find_spec(module) else decline
