"""Replacing the innermost forward of one module instance.

Offloading, caches and parallelism wrap a module's forward. The fused forward takes the place of the stock one at the
bottom of those wrappers, so they keep working whether they were added before it or after.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves

from interfuse.ops.checks import FLOATS

_MARK = "_interfuse_obstacle"

Obstacle = Callable[[Any], str | None]
"""Why a module's stock code must run for now, if it must. Asked on every call, as hooks and processors come and go."""


@dataclass(frozen=True)
class Fusion:
    """A replacement for the forward of one stock class."""

    forward: Callable[..., Any]  # with the stock signature; it returns NotImplemented to leave a call to stock code
    summary: str
    obstacle: Obstacle = lambda module: None
    # For a block whose linear layers may be quantized: the children whose layers may not.
    sensitive: tuple[str, ...] | None = None
    in_block: bool = False  # the class is a general one, and only the children of the family's blocks are meant


def is_plain(tensor: Tensor) -> bool:
    """Whether this is neither quantized nor sharded by a tensor subclass, nor a float that the ops do not take."""
    return (type(tensor) is Tensor or type(tensor) is nn.Parameter) and (
        tensor.dtype in FLOATS or not tensor.is_floating_point()
    )


def _has_torch_hooks(module: nn.Module) -> bool:
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_bare(module: nn.Module, cls: type) -> bool:
    """Whether calling `module` would do what `cls` does and no more, so that its parent may do the work for it."""
    if type(module) is not cls or _has_torch_hooks(module):
        return False
    if "forward" in module.__dict__ and not _is_innermost(module, module.forward):
        return False
    for weight in module._parameters.values():  # noqa: SIM110  # a generator would double the cost of this hot check
        if weight is not None and not is_plain(weight):
            return False
    return True


def runs_fused(module: Any) -> bool:
    """Whether a call would go straight to a fused forward."""
    return is_bare(module, type(module)) and _is_clear(module, module.forward)


def takes_extras(module: nn.Module) -> bool:
    """Whether a fused forward would get arguments of ours. Offloading and caches hand them on, but a hook may look."""
    slots = [getattr(owner, name) for owner, name in _innermost_slots(module)]
    return bool(slots) and not _has_torch_hooks(module) and all(_is_clear(module, forward) for forward in slots)


def _is_clear(module: nn.Module, forward: Any) -> bool:
    return hasattr(forward.__func__, _MARK) and getattr(forward.__func__, _MARK)(module) is None


def _is_innermost(module: nn.Module, forward: object) -> bool:
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    return forward.__func__ is type(module).forward or hasattr(forward.__func__, _MARK)


def _innermost_slots(module: nn.Module) -> Iterator[tuple[object, str]]:
    """Where the forward is kept: on the module, by accelerate's hook, or by the first of diffusers' hooks."""
    slots: list[tuple[object, str]] = [(module, "forward"), (module, "_old_forward")]
    for reference in getattr(getattr(module, "_diffusers_hook", None), "_fn_refs", ()):
        slots += [(reference, "forward"), (reference, "original_forward")]
    return ((owner, name) for owner, name in slots if _is_innermost(module, getattr(owner, name, None)))


def _suits(module: nn.Module, arguments: tuple[Any, ...]) -> bool:
    """Whether the ops can serve a call: they have no backward pass, no float64, and no tensor subclasses."""
    for argument in arguments:
        if isinstance(argument, Tensor) and not is_plain(argument):
            return False
    if not torch.is_grad_enabled():
        return True
    return not any(isinstance(t, Tensor) and t.requires_grad for t in (*tree_leaves(arguments), *module.parameters()))


@cache
def _guarded(cls: Any, fusion: Fusion) -> Callable[..., Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _suits(self, (*args, *kwargs.values())) and fusion.obstacle(self) is None:
            result = fusion.forward(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return cls.forward(self, *args, **kwargs)

    # torch.compile keeps its graphs, and counts its recompilations, per code object.
    forward.__code__ = forward.__code__.replace(co_name=f"{cls.__name__}_forward")
    setattr(forward, _MARK, fusion.obstacle)
    return update_wrapper(forward, cls.forward)


def install(module: nn.Module, fusion: Fusion) -> bool:
    """Returns False if the stock forward is nowhere to be found."""
    cls: type = type(module)
    slots = list(_innermost_slots(module))
    for owner, name in slots:
        setattr(owner, name, MethodType(_guarded(cls, fusion), module))
    return bool(slots)


def uninstall(module: nn.Module) -> None:
    for owner, name in list(_innermost_slots(module)):
        if not hasattr(getattr(owner, name), _MARK):
            continue
        if owner is module and name == "forward":
            del module.forward
        else:
            setattr(owner, name, MethodType(type(module).forward, module))
