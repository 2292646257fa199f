"""Playing a block from a tape. Up to a few thousand tokens, its Python would take longer than its kernels.

Calls that are described alike share a tape, whichever block gets them.
"""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from interfuse.adapters.describing import Description, Outline
from interfuse.adapters.first_call import would_go_unnoticed
from interfuse.dispatch.op import backend_for, dispatch_modes
from interfuse.dispatch.tape import Tape, record
from interfuse.nn.bare import has_global_hooks

MAX_CALLS = 512  # descriptions that are remembered, so that memory stays flat however many lengths a server sees

_outlines: WeakKeyDictionary[nn.Module, tuple[Outline, object]] = WeakKeyDictionary()
_kinds: dict[tuple[Any, ...], object] = {}  # a token for each outline's key, which is long
# For each call: its tape, or the blocks that have had it, or None if it cannot be recorded.
_calls: dict[tuple[Any, ...], Tape | set[int] | None] = {}


def _is_watched() -> bool:
    """Whether something outside the block could see its ops, or change them."""
    if dispatch_modes() or torch.jit.is_tracing() or torch._C._is_any_autocast_enabled() or has_global_hooks():
        return True
    return any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


def _describe(block: nn.Module, arguments: Any) -> tuple[tuple[Any, ...], list[Tensor], list[int]] | None:
    """The call's key, and a tensor from each of its storages with that storage's address."""
    outline, kind = _outlines.get(block, (None, None))
    held = outline and outline.check()
    if not held and would_go_unnoticed(block, ()):
        outline = Outline(block)
        held, kind = outline.check(), _kinds.setdefault(outline.key, object())
        _outlines[block] = outline, kind
    if outline is None or not held:
        return None
    weights, attributes = held
    call = Description((arguments, attributes))
    addresses = outline.addresses + call.addresses
    if call.is_foreign or gcd(16, *addresses) != 16:
        return None
    return (kind, *call.key), weights + call.owners, addresses


def repeat(forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`forward(block, ...)`. It is recorded once a block gets the same call again, so a lone step pays for no tape."""
    run, first = partial(forward, block, *args, **kwargs), next(iter(args or kwargs.values()), None)
    if not isinstance(first, Tensor) or backend_for(first.device) != "triton" or _is_watched():
        return run()
    if max(len(_calls), len(_kinds)) >= MAX_CALLS:
        forget_tapes()
    if (described := _describe(block, (args, kwargs))) is None:
        return run()
    key, owners, addresses = described
    known = _calls.setdefault(key, set())
    if isinstance(known, Tape):
        return known.play(owners, addresses)
    if known is None:
        return run()
    if id(block) not in known:
        known.add(id(block))
        return run()
    result, _calls[key] = record(run, owners) if would_go_unnoticed(block, (args, kwargs)) else (run(), None)
    return result


def forget_tapes() -> None:
    for table in (_outlines, _kinds, _calls):
        table.clear()
