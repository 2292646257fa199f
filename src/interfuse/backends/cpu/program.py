"""A program: the kernels of one call, which run as steps of one parallel region.

It is planned on stand-ins, which are meta tensors laid out like the call's. So a plan can take views and make
temporaries as eager code would, and an op can be built from other ops' steps.
"""

import struct
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cache
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, get_num_threads

from interfuse.backends import Kernel, cpu, decline
from interfuse.backends.cpu import threads
from interfuse.backends.cpu.compiler import compile_function
from interfuse.backends.cpu.memory import LINE, pointer_to
from interfuse.backends.cpu.shares import Thread
from interfuse.backends.cpu.targets import Target
from interfuse.backends.cpu.vectors import F32, I32, Value

PARALLEL_WORK = 1 << 15  # elements, below which waking the other threads costs more than it saves
POOLED_WORK = 1 << 20  # the same for Python's threads
PIECE_WORK = 1 << 14  # the least that a thread claims. A run of smaller steps is left to one, and needs no barriers.
KEPT_WORKSPACE = 32 << 20  # bytes that a Python thread keeps between calls

_SHARED, _PRIVATE = 0, -1  # slots; the call's tensors have those from 1
_META = torch.device("meta")


class _Workspaces(threading.local):
    """Each Python thread's: its size, its address, and the memory itself."""

    workspace: tuple[int, int, Any] = -1, 0, None

    def larger(self, size: int) -> tuple[int, int, Any]:
        memory = np.zeros(size + LINE, np.uint8)
        memory = memory[-memory.ctypes.data % LINE :]
        made = size, memory.ctypes.data, memory.data
        if size <= KEPT_WORKSPACE:
            self.workspace = made
        return made


_local = _Workspaces()


@cache
def _packer(addresses: int) -> Callable[..., bytes]:
    return struct.Struct(f"{threads.WORKSPACE + 1 + addresses}q").pack


class _Word(Enum):
    """What stands in a kernel's signature for an argument that is passed as it runs."""

    INT, FLOAT, ADDRESS, PRIVATE = range(4)


class Program:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.steps: list[tuple[int, array[int], int]] = []
        self.places: dict[Any, tuple[int, int]] = {}  # each stand-in's storage: its slot, and its offset there
        self.bytes = {_SHARED: threads.HEADER_BYTES, _PRIVATE: 0}  # of the temporaries in scope
        self.peak = dict(self.bytes)
        self.work = 0
        self.explain: Callable[[Sequence[Any]], object] | None = None  # raises the error that made a step fail

    def stand_ins(self, arguments: Sequence[Any], device: torch.device = _META) -> list[Any]:
        """For a call's arguments, which start with its tensors."""
        made = list(arguments)
        for position, given in enumerate(arguments):
            if isinstance(given, Tensor):
                made[position] = torch.empty_strided(given.shape, given.stride(), dtype=given.dtype, device=device)
                self.places[made[position].untyped_storage()] = position + 1, 0
        return made

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self.places

    def position(self, tensor: Tensor) -> int:
        """Among the call's tensors."""
        return self.places[tensor.untyped_storage()][0] - 1

    def temporary(self, *shape: int, dtype: torch.dtype = torch.float32, private: bool = False) -> Tensor:
        """Memory that lasts for one call. Each thread has its own of a private one.

        Rows are an odd number of cache lines apart, so that the same columns of many rows fit in a cache together.
        """
        strides = [(-(-shape[-1] * dtype.itemsize // LINE) | 1) * LINE // dtype.itemsize, 1]
        for size in reversed(shape[:-1]):
            strides.insert(0, size * strides[0])
        return self.reserve(torch.empty_strided(shape, strides[1:], dtype=dtype, device=_META), private)

    def reserve(self, tensor: Tensor, private: bool = False) -> Tensor:
        """Make a new tensor stand for a temporary."""
        slot, storage = _PRIVATE if private else _SHARED, tensor.untyped_storage()
        self.places[storage] = slot, self.bytes[slot]
        self.bytes[slot] += -(-storage.nbytes() // LINE) * LINE
        return tensor

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The memory of temporaries that are made inside is used again afterwards."""
        before = dict(self.bytes)
        yield
        self.peak = {slot: max(size, self.peak[slot]) for slot, size in self.bytes.items()}
        self.bytes = before

    def add(self, kernel: Callable[..., Any], work: int, **arguments: Any) -> None:
        """A step that calls `kernel(thread, **arguments)` and touches about `work` elements.

        Tensors, floats and plain integers are passed as it runs. All else is compiled in.
        """
        words = array("q")
        signature = tuple([(name, self._flatten(argument, words)) for name, argument in arguments.items()])
        self.steps.append((_compiled(kernel, signature, self.target), words, work // PIECE_WORK))
        self.work += work

    def _flatten(self, argument: Any, words: "array[int]") -> Any:
        if type(argument) is int:
            words.append(argument)
            return _Word.INT
        if type(argument) is float:
            words.extend(struct.unpack("i", np.float32(argument).tobytes()))
            return _Word.FLOAT
        if isinstance(argument, Tensor):
            slot, offset = self.places[argument.untyped_storage()]
            words.extend((slot, offset + int(argument.storage_offset()) * argument.element_size()))
            return _Word.PRIVATE if slot == _PRIVATE else _Word.ADDRESS
        if isinstance(argument, tuple):
            return type(argument), *[self._flatten(part, words) for part in argument]
        return argument

    def kernel(self) -> Kernel:
        runtime, explain, steps = threads.openmp(), self.explain, self.steps
        alone, together, calls = threads.launcher(self.target, runtime)
        table = array("q", [word for code, words, pieces in steps for word in (code, words.buffer_info()[0], pieces)])
        shared, private = (max(self.bytes[slot], self.peak[slot]) for slot in (_SHARED, _PRIVATE))
        parallel = self.work >= (POOLED_WORK if runtime is None else PARALLEL_WORK)
        fixed = table.buffer_info()[0], len(steps), shared, private, calls.buffer_info()[0]

        def run(tensors: Sequence[Any], addresses: Sequence[int], held: object = (table, steps)) -> None:
            team = min(get_num_threads(), threads.MOST_THREADS) if parallel else 1
            size, address, memory = _local.workspace
            if size < shared + team * private:
                size, address, memory = _local.larger(shared + team * private)
            if team == 1:
                alone(_packer(len(addresses))(0, 1, *fixed, address, *addresses))
            else:
                together(_packer(len(addresses))(threads.ASK_OPENMP, team, *fixed, address, *addresses), team)
            if explain and memory[0]:
                explain(tensors)
                raise RuntimeError("an index was changed by another thread while it was read")

        return run


@cache
def _compiled(kernel: Callable[..., Any], signature: tuple[tuple[str, Any], ...], target: Target) -> int:
    def step(words: Value, addresses: Value, private: Value, number: Value, team: Value, pieces: Value) -> Any:
        arguments, slots, places = threads.words_at(words), threads.words_at(addresses), count()

        def rebuild(form: Any) -> Any:
            if isinstance(form, tuple):
                parts = [rebuild(part) for part in form[1:]]
                return form[0]._make(parts) if hasattr(form[0], "_make") else tuple(parts)
            if not isinstance(form, _Word):
                return form
            word = arguments[next(places)]
            if form in (_Word.INT, _Word.FLOAT):
                return word if form is _Word.INT else word.to(I32).view(F32)
            return pointer_to((private if form is _Word.PRIVATE else slots[word]) + arguments[next(places)])

        thread = Thread(number, team, pieces, threads.words_at(slots[_SHARED] + LINE))
        return kernel(thread, **{name: rebuild(form) for name, form in signature})

    return compile_function(step, 6, target)


def planner(add_steps: Callable[..., object]) -> Callable[..., Kernel]:
    """Make a `plan` of `add_steps(program, *inputs, *outputs, *options)`, which may return NotImplemented."""

    def plan(*arguments: Any, target: Target | None = None) -> Kernel:
        program = Program(target or cpu.target())
        return decline if add_steps(program, *program.stand_ins(arguments)) is NotImplemented else program.kernel()

    return plan
