"""Telling whether a module is what it seems, so that its parent may do its work for it."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from interfuse.backends import run_while_tracing
from interfuse.ops.checks import FLOATS

FUSED = "_interfuse_obstacle"  # an attribute of each fused forward, which holds its obstacle

# Whose code a stock class's forward may be, or be wrapped in.
_LIBRARIES = ("torch.", "diffusers.", "transformers.", "kernels.", "peft.", "interfuse.")

Obstacle = Callable[[Any], str | None]
"""Why a module's stock code must run for now, if it must. Asked on every call, as hooks and processors come and go."""


def is_plain(tensor: Tensor) -> bool:
    """Whether this is neither quantized nor sharded by a tensor subclass, nor a float that the ops do not take."""
    return (type(tensor) is Tensor or type(tensor) is nn.Parameter) and (
        tensor.dtype in FLOATS or not tensor.is_floating_point()
    )


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def has_torch_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or has_global_hooks()


def is_innermost(module: nn.Module, forward: object) -> bool:
    """Whether this is the module's stock forward or a fused one, and no wrapper."""
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    return forward.__func__ is type(module).forward or hasattr(forward.__func__, FUSED)


@run_while_tracing
def _is_patched(cls: Any) -> bool:
    """Some apps replace the forward of a whole class. `functools.wraps` would hide that in its `__module__`."""
    return not getattr(cls.forward, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES)


def is_bare(module: nn.Module, cls: type) -> bool:
    """Whether calling `module` would do what `cls` does and no more."""
    if type(module) is not cls or has_torch_hooks(module) or _is_patched(cls):
        return False
    if "forward" in module.__dict__ and not is_innermost(module, module.forward):
        return False
    for weight in module._parameters.values():  # noqa: SIM110  # a generator would double the cost of this hot check
        if weight is not None and not is_plain(weight):
            return False
    return True
