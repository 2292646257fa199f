"""Playing a block from a tape. Up to a few thousand tokens, its Python would take longer than its kernels.

A call is described by all that a fused forward may look at, short of the values in its tensors. Calls that are
described alike share a tape, which holds none of their tensors.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from math import gcd
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from interfuse.adapters.first_call import would_go_unnoticed
from interfuse.dispatch.op import backend_for, dispatch_modes
from interfuse.dispatch.tape import Tape, record
from interfuse.nn.bare import has_global_hooks

MAX_CALLS = 512  # descriptions that are remembered, so that memory stays flat however many lengths a server sees

# For each class of attention processor: whether one has been set to run code that a tape would miss.
RUNS_FOREIGN_CODE: dict[type, Callable[[Any], bool]] = {}

_VALUES = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size))
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}

# For each description: its tape, or the blocks that have had such a call, or None if it cannot be recorded.
_calls: dict[tuple[Any, ...], Tape | set[int] | None] = {}


class Description:
    def __init__(self, block: nn.Module, arguments: Iterable[Any]) -> None:
        self.key: list[Any] = []
        self.slots: dict[Any, int] = {}  # of the storages
        self.owners: list[Tensor] = []
        self.is_foreign = False
        self.add(arguments)
        self.add_module(block)

    def add_module(self, module: Any) -> None:
        state, kind = vars(module), type(module)
        names = state.keys() - _TORCHS_OWN
        children, weights, buffers = state["_modules"], state["_parameters"], state["_buffers"]
        hooked = bool(state["_forward_hooks"] or state["_forward_pre_hooks"])
        self.key += kind, kind.forward, hooked, *names, *weights, *buffers, len(children), *children
        self.add((*map(state.get, names), *weights.values(), *buffers.values()))
        for child in children.values():
            if child is None:
                self.key.append(None)
            else:
                self.add_module(child)

    def add(self, values: Iterable[Any]) -> None:
        key = self.key
        for x in values:
            kind = type(x)
            if kind in _VALUES:
                key.append(x)
            elif (kind is nn.Parameter or kind is Tensor) and x.layout is torch.strided:
                slot = self.slots.setdefault(x.untyped_storage(), len(self.owners))
                if slot == len(self.owners):
                    self.owners.append(x)
                key += x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.is_neg(), slot, x.storage_offset()
            elif kind is dict or kind is OrderedDict:
                key += kind, len(x), *x
                self.add(x.values())
            elif kind is tuple or kind is list:
                key += kind, len(x)
                self.add(x)
            else:
                key.append(x.__func__ if kind is MethodType else x if isinstance(x, Enum) else kind)
                self.is_foreign |= kind in RUNS_FOREIGN_CODE and RUNS_FOREIGN_CODE[kind](x)


def _is_watched() -> bool:
    """Whether something outside the block could see its ops, or change them."""
    if dispatch_modes() or torch.jit.is_tracing() or torch._C._is_any_autocast_enabled() or has_global_hooks():
        return True
    return any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


def repeat(forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`forward(block, ...)`. It is recorded once a block gets the same call again, so a lone step pays for no tape."""
    run, first = partial(forward, block, *args, **kwargs), next(iter(args or kwargs.values()), None)
    if not isinstance(first, Tensor) or backend_for(first.device) != "triton" or _is_watched():
        return run()
    call = Description(block, (args, kwargs))
    key, addresses = tuple(call.key), [storage.data_ptr() for storage in call.slots]
    if call.is_foreign or gcd(16, *addresses) != 16:
        return run()
    if len(_calls) >= MAX_CALLS:
        forget_tapes()
    known = _calls.setdefault(key, set())
    if isinstance(known, Tape):
        return known.play(call.owners, addresses)
    if known is None:
        return run()
    if id(block) not in known:
        known.add(id(block))
        return run()
    result, _calls[key] = record(run, call.owners) if would_go_unnoticed(block, (args, kwargs)) else (run(), None)
    return result


def forget_tapes() -> None:
    _calls.clear()
