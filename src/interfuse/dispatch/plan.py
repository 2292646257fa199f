"""A checked call, kept so that the next one like it only allocates and launches.

Reading a tensor's shape, strides, dtype and device from Python takes as long as launching a small kernel. So the plans
use the two helpers that torch.compile's generated code uses for the same job: its tensor guards and its allocator.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from interfuse.backends import Kernel
from interfuse.backends.cpu import pages

Tensors = tuple[Any, ...]  # an op's inputs and then its outputs, with None for each that is absent
Slots = tuple[int, ...]
Plan = Callable[[Tensors], Tensors | None]
"""Runs a call and returns its outputs, or returns None if the tensors are not like those that it was made for."""

_helpers: Any = torch._C._dynamo.guards
dict_version: Callable[[dict[Any, Any]], int] = _helpers.dict_version  # a new number after each change
reinterpret: Callable[..., Tensor] = _helpers._reinterpret_tensor  # `as_strided` in half the time; offsets add up

# Spelled out for each pattern of tensors, as dataclasses does it: loops over them would double the cost of a call.
_TEMPLATE = """
def bind(guards, allocators, kernel, check_overlap):
    def plan(tensors):
        {all}, = tensors
        if {as_planned}:
            {allocate}
            addresses = {addresses},
            if check_overlap:
                check_overlap(addresses)
                increment_version(({written}))  # so that autograd notices if it had saved one
            kernel(({all},), addresses)
            return {outputs},
    return plan
"""


@cache
def _binder(inputs: int, total: int, groups: tuple[Slots, ...], fresh: Slots) -> Callable[..., Plan]:
    def names(slots: Iterable[int]) -> str:
        return ", ".join(f"t{slot}" for slot in slots)

    given = {slot for group in groups for slot in group}
    conditions = [f"t{slot} is None" for slot in range(total) if slot not in given]
    conditions += [f"guards[{number}]({names(group)})" for number, group in enumerate(groups)]
    source = _TEMPLATE.format(
        all=names(range(total)),
        as_planned=" and ".join(conditions),
        allocate="; ".join(f"t{slot} = allocators[{number}]()" for number, slot in enumerate(fresh)),
        addresses=", ".join(f"t{slot}.data_ptr()" if slot in (*given, *fresh) else "0" for slot in range(total)),
        written="".join(f"t{slot}, " for slot in given if slot >= inputs),
        outputs=names(range(inputs, total)),
    )
    scope: dict[str, Any] = {"increment_version": increment_version}
    exec(source, scope)
    return scope["bind"]


def _distinct_groups(tensors: Tensors) -> tuple[Slots, ...]:
    """The slots that hold tensors, in as few groups as keep any tensor from being twice in one, which guards refuse."""
    groups: list[dict[int, int]] = []
    for slot, tensor in enumerate(tensors):
        if tensor is not None:
            if all(id(tensor) in group for group in groups):
                groups.append({})
            next(group for group in groups if id(tensor) not in group)[id(tensor)] = slot
    return tuple(tuple(group.values()) for group in groups)


def guard_for(tensors: Iterable[Tensor]) -> Callable[..., bool]:
    """Tells whether some distinct tensors have the types, layouts and devices of these."""
    return _helpers.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def allocator(like: Tensor) -> Callable[[], Tensor]:
    shape, strides = tuple(like.shape), like.stride()
    if like.is_cuda and torch.cuda.device_count() == 1:  # it can only serve the current GPU
        return partial(_helpers._empty_strided_cuda, shape, strides, like.dtype)
    if like.is_cpu:
        allocate = partial(_helpers._empty_strided_cpu, shape, strides, like.dtype)
        return allocate if like.nbytes < pages.FRESH_BYTES else partial(pages.in_huge_pages, allocate)
    return partial(torch.empty_strided, shape, strides, dtype=like.dtype, device=like.device)


def make_plan(
    given: Tensors, results: Tensors, kernel: Kernel, check_overlap: Callable[[tuple[int, ...]], None] | None
) -> Plan:
    """A plan for calls like `given`, whose outputs, allocated or given, were `results`."""
    inputs, groups = len(given) - len(results), _distinct_groups(given)
    fresh = {slot: t for slot, t in enumerate(results, inputs) if t is not None and given[slot] is None}
    guards = [guard_for([given[slot] for slot in group]) for group in groups]
    bind = _binder(inputs, len(given), groups, tuple(fresh))
    return bind(guards, [allocator(tensor) for tensor in fresh.values()], kernel, check_overlap)
