"""The allocations and launches of a call, noted once and then played on other tensors with none of its Python.

Views are not on a tape: each tensor is a place in some storage, and a launch needs only its address.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from interfuse import backends
from interfuse.dispatch.op import REGISTERED
from interfuse.dispatch.plan import allocator, reinterpret

_ATEN = torch.ops.aten
_ALLOCATIONS = {_ATEN.empty, _ATEN.empty_like, _ATEN.empty_strided, _ATEN.new_empty}
_UNREPEATABLE = {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class Place(NamedTuple):
    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    shift: int | None = None  # from the start of the slot's own tensor; None if it is that tensor


class Slots(NamedTuple):
    """For each storage, a tensor that keeps it alive, and its address. Slot 0 stands for an absent tensor."""

    owners: list[Any]
    addresses: list[int]

    def add(self, tensor: Tensor) -> None:
        self.owners.append(tensor)
        self.addresses.append(tensor.untyped_storage().data_ptr())

    def fill(self, value: Any) -> Any:
        """With a tensor for each `Place` in it."""
        if type(value) is not Place:
            return type(value)(map(self.fill, value)) if type(value) in (list, tuple) else value
        owner = self.owners[value.slot]
        if value.shift is None:
            return owner
        if owner.dtype == value.dtype:
            return reinterpret(owner, value.shape, value.strides, value.shift)
        view = owner.new_empty(0, dtype=value.dtype)
        return view.set_(owner.untyped_storage(), value.offset, value.shape, value.strides)


Step = Callable[[Slots], None]


def _allocate(allocate: Callable[[], Tensor], slots: Slots) -> None:
    slots.add(allocate())


def _launch(kernel: backends.Kernel, places: list[Any], offsets: list[tuple[int, int]], slots: Slots) -> None:
    starts = slots.addresses
    tensors: Any = map(slots.fill, places)  # which a kernel that has run before does not look at
    kernel(tensors, [starts[slot] + offset for slot, offset in offsets])


def _call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], fresh: list[int], slots: Slots) -> None:
    result = op(*map(slots.fill, args), **{name: slots.fill(value) for name, value in kwargs.items()})
    for number in fresh:
        slots.add(_results(result)[number])


def _results(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (tuple, list)) else (result,)


class Tape(NamedTuple):
    steps: list[tuple[Step, list[int]]]  # each with the slots that no later one needs
    result: Any

    def play(self, owners: Sequence[Tensor], addresses: Sequence[int]) -> Any:
        """For a tensor from each storage of the inputs, and those storages' addresses, in the order of `record`."""
        slots = Slots([None, *owners], [0, *addresses])
        for step, spent in self.steps:
            step(slots)
            for slot in spent:
                slots.owners[slot] = None
        return slots.fill(self.result)


@contextmanager
def _intercepting(intercept: Callable[..., None] | None) -> Iterator[None]:
    token = backends.INTERCEPTOR.set(intercept)
    try:
        yield
    finally:
        backends.INTERCEPTOR.reset(token)


class _Recorder(TorchDispatchMode):
    def __init__(self, owners: Sequence[Tensor]) -> None:
        super().__init__()
        self.slots = WeakIdKeyDictionary()
        self.wholes: dict[int, Place] = {}  # that of each slot's own tensor
        self.steps: list[Step] = []
        self.last_steps: dict[int, int] = {}
        self.is_complete = True
        for owner in owners:
            is_new = self.adopt(owner)
            self.is_complete &= is_new

    def adopt(self, tensor: Tensor) -> bool:
        """Gives its storage a slot, and says so, unless it has one."""
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.untyped_storage() in self.slots:
            return False
        self.slots[tensor.untyped_storage()] = len(self.wholes) + 1
        self.place(tensor)
        return True

    def place(self, tensor: Tensor) -> Place:
        """As the next step uses it."""
        is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_conj() and not tensor.is_neg()
        slot = self.slots.get(tensor.untyped_storage(), 0) if is_plain else 0
        self.is_complete &= slot > 0
        self.last_steps[slot] = len(self.steps)
        place = Place(slot, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        whole = self.wholes.setdefault(slot, place)
        return place if place == whole else place._replace(shift=place.offset - whole.offset)

    def places(self, tree: Any) -> Any:
        return tree_map_only(Tensor, self.place, tree)

    def launch(self, kernel: backends.Kernel, tensors: Sequence[Any], addresses: Sequence[int]) -> None:
        places = self.places(list(tensors))
        offsets = [(0, 0) if at is None else (at.slot, at.offset * at.dtype.itemsize) for at in places]
        self.steps.append(partial(_launch, kernel, places, offsets))
        with _intercepting(None), _disable_current_modes():
            kernel(tensors, addresses)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in REGISTERED:
            with self:
                return REGISTERED[op](*args)
        places, named_places = self.places((args, kwargs or {}))
        result = op(*args, **kwargs or {})
        is_repeatable = _UNREPEATABLE.isdisjoint(op.tags) and not isinstance(result, (int, float, complex))
        self.is_complete &= op.namespace == "aten" and is_repeatable
        fresh = [number for number, x in enumerate(_results(result)) if self.adopt(x)]
        if op.overloadpacket in _ALLOCATIONS:
            self.steps.append(partial(_allocate, allocator(result)))
        elif fresh or op._schema.is_mutable:
            self.steps.append(partial(_call, op._op, places, named_places, fresh))
        return result


def record(call: Callable[[], Any], owners: Sequence[Tensor]) -> tuple[Any, Tape | None]:
    """The call's result, and a tape unless it read a tensor from elsewhere, or a value that could steer its Python.

    `owners` has a tensor from each storage of its inputs. All its work must be torch's ops and Triton kernels of ours,
    and its result a tensor or a tuple of them.
    """
    recorder = _Recorder(owners)
    with _intercepting(recorder.launch), recorder:
        result = call()
    places = recorder.places(result)
    if not recorder.is_complete or not all(isinstance(x, Tensor) for x in tree_leaves(result)):
        return result, None
    ends = recorder.last_steps.items()
    steps = [(step, [slot for slot, end in ends if end == number]) for number, step in enumerate(recorder.steps)]
    return result, Tape(steps, places)
