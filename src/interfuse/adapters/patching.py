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
from torch.utils._pytree import tree_leaves

from interfuse.adapters.first_call import is_known, rehearse
from interfuse.adapters.repeating import repeat
from interfuse.nn.bare import FUSED, Obstacle, has_torch_hooks, is_bare, is_innermost, is_plain

PRECISION = "_interfuse_precision"  # set on an attention module
UNREHEARSED = "_interfuse_unrehearsed"  # set on the first module of each class, until it is called


@dataclass(frozen=True)
class Fusion:
    """A replacement for the forward of one stock class."""

    forward: Callable[..., Any]  # with the stock signature; it returns NotImplemented to leave a call to stock code
    summary: str
    obstacle: Obstacle = lambda module: None
    # For a block whose linear layers may be quantized: the children whose layers may not.
    sensitive: tuple[str, ...] | None = None
    attends: bool = False  # every query to every key, which `interfuse.attention` can do
    in_block: bool = False  # the class is a general one, and only the children of the family's blocks are meant


def runs_fused(module: Any) -> bool:
    """Whether a call would go straight to a fused forward."""
    return is_bare(module, type(module)) and _is_clear(module, module.forward)


def takes_extras(module: nn.Module) -> bool:
    """Whether a fused forward would get arguments of ours. Offloading and caches hand them on, but a hook may look."""
    slots = [getattr(owner, name) for owner, name in _innermost_slots(module)]
    return bool(slots) and not has_torch_hooks(module) and all(_is_clear(module, forward) for forward in slots)


def _is_clear(module: nn.Module, forward: Any) -> bool:
    return hasattr(forward.__func__, FUSED) and getattr(forward.__func__, FUSED)(module) is None


def _innermost_slots(module: nn.Module) -> Iterator[tuple[object, str]]:
    """Where the forward is kept: on the module, by accelerate's hook, or by the first of diffusers' hooks."""
    slots: list[tuple[object, str]] = [(module, "forward"), (module, "_old_forward")]
    for reference in getattr(getattr(module, "_diffusers_hook", None), "_fn_refs", ()):
        slots += [(reference, "forward"), (reference, "original_forward")]
    return ((owner, name) for owner, name in slots if is_innermost(module, getattr(owner, name, None)))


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
    repeats = fusion.sensitive is not None and is_known(cls)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _suits(self, (*args, *kwargs.values())) and fusion.obstacle(self) is None:
            is_eager = not torch.compiler.is_compiling()
            if is_eager and self.__dict__.pop(UNREHEARSED, False):
                rehearse(fusion.forward, self, *args, **kwargs)
            if is_eager and repeats:
                result = repeat(fusion.forward, self, *args, **kwargs)
            else:
                result = fusion.forward(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return cls.forward(self, *args, **kwargs)

    # torch.compile keeps its graphs, and counts its recompilations, per code object.
    forward.__code__ = forward.__code__.replace(co_name=f"{cls.__name__}_forward")
    setattr(forward, FUSED, fusion.obstacle)
    return update_wrapper(forward, cls.forward)


def install(module: nn.Module, fusion: Fusion) -> bool:
    """Returns False if the stock forward is nowhere to be found."""
    cls: type = type(module)
    slots = list(_innermost_slots(module))
    for owner, name in slots:
        setattr(owner, name, MethodType(_guarded(cls, fusion), module))
    return bool(slots)


def uninstall(module: nn.Module) -> None:
    vars(module).pop(PRECISION, None)
    vars(module).pop(UNREHEARSED, None)
    for owner, name in list(_innermost_slots(module)):
        if not hasattr(getattr(owner, name), FUSED):
            continue
        if owner is module and name == "forward":
            del module.forward
        else:
            setattr(owner, name, MethodType(type(module).forward, module))
