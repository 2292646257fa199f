"""Describing all that a fused forward may look at, short of the values in its tensors."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from itertools import chain
from operator import itemgetter
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from interfuse.dispatch.plan import dict_version, guard_for

# For each class of attention processor: whether one has been set to run code that a tape would miss.
RUNS_FOREIGN_CODE: dict[type, Callable[[Any], bool]] = {}

_VALUES = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size))
_SETTLED = _VALUES | {MethodType}
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}
_WEIGHT_TABLES = itemgetter("_parameters", "_buffers")
_OTHER_TABLES = itemgetter("_modules", "_forward_hooks", "_forward_pre_hooks")


class Description:
    """Of some values. `key` holds none of their tensors, and `owners` has one from each storage."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.key: list[Any] = []
        self.owners: list[Tensor] = []
        self.slots: dict[Any, int] = {}
        self.is_foreign = False
        self._add(values)
        self.addresses = [storage.data_ptr() for storage in self.slots]

    def _add(self, values: Iterable[Any]) -> None:
        key = self.key
        for x in values:
            kind = type(x)
            if kind in _VALUES:
                key.append(x)
            elif kind is tuple or kind is list:
                key += kind, len(x)
                self._add(x)
            elif (kind is Tensor or kind is nn.Parameter) and x.layout is torch.strided:
                slot = self.slots.setdefault(x.untyped_storage(), len(self.owners))
                if slot == len(self.owners):
                    self.owners.append(x)
                key += x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.is_neg(), slot, x.storage_offset()
            elif isinstance(x, dict):
                key += kind, len(x), *x
                self._add(x.values())
            else:
                key.append(x.__func__ if kind is MethodType else x if isinstance(x, Enum) else kind)
                self.is_foreign |= kind in RUNS_FOREIGN_CODE and RUNS_FOREIGN_CODE[kind](x)


def _is_settled(value: Any) -> bool:
    return all(map(_is_settled, value)) if type(value) is tuple else type(value) in _SETTLED


def _stamp(modules: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    """What changes if any of them is given another attribute, child, hook or weight; and their weights."""
    states: list[Any] = list(map(vars, modules))
    tables = list(chain.from_iterable(map(_WEIGHT_TABLES, states)))
    weights = [weight for table in tables for weight in table.values() if weight is not None]
    versions = map(dict_version, chain(states, tables, *map(_OTHER_TABLES, states)))
    places = chain(map(Tensor.data_ptr, weights), map(Tensor.storage_offset, weights))
    return [*_code_of(modules), *versions, *places], weights


def _code_of(modules: Sequence[Any]) -> list[Any]:
    kinds: list[Any] = list(map(type, modules))
    return kinds + [kind.forward for kind in kinds]


class Outline:
    """A block's description, which keeps nothing alive. Checking that it still holds is far cheaper than making it.

    Attributes that can change in place are `loose`, and are left to each call's description.
    """

    def __init__(self, block: nn.Module) -> None:
        modules = list(block.modules())
        self.modules = list(map(weakref.ref, modules))
        self.stamp, weights = _stamp(modules)
        self.guard = guard_for(weights)
        self.loose: list[tuple[int, str]] = []
        numbers = {id(part): number for parts in (modules, weights) for number, part in enumerate(parts)}
        parts: list[Any] = []
        for number, module in enumerate(modules):
            state = vars(module)
            names = sorted(state.keys() - _TORCHS_OWN)
            settled = {name: state[name] for name in names if _is_settled(state[name])}
            self.loose += [(number, name) for name in names if name not in settled]
            children = {name: numbers.get(id(child)) for name, child in module._modules.items()}
            parts += names, settled, children, *_WEIGHT_TABLES(state)
        found = Description(parts)
        self.key, self.addresses = (*_code_of(modules), *found.key), found.addresses
        self.owners = [numbers[id(owner)] for owner in found.owners]

    def check(self) -> tuple[list[Tensor], list[Any]] | None:
        """If it still holds: a weight from each storage, and the loose attributes."""
        modules = [module() for module in self.modules]
        if None in modules:
            return None
        stamp, weights = _stamp(modules)
        if stamp != self.stamp or not self.guard(*weights):
            return None
        return [weights[number] for number in self.owners], [vars(modules[at])[name] for at, name in self.loose]
