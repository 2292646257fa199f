"""Launching a compiled kernel through the CUDA driver, from arguments that were packed once.

Triton inspects every argument on every launch, which takes several times as long as the launch itself, and first
builds a launcher for each kernel with the C compiler. This relies on how Triton lays out a kernel's parameters, so it
is used only with the versions in which that is known.
"""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from threading import Lock
from typing import Any

import torch
import triton
from packaging.version import Version

KNOWN_LAYOUT = Version(triton.__version__).release < (3, 10) and not torch.version.hip

Replay = Callable[[int, Sequence[int]], bool]
"""Launches on a stream, with the tensors' addresses, and says whether the driver took it."""

# One buffer holds a CUlaunchConfig and then eight bytes for each argument.
_GRID = struct.Struct("7I4x")  # programs and threads on three axes each, and bytes of shared memory
_STREAM = "QQI4x"  # and the address and number of launch attributes
_SCRATCH_POINTERS = 2  # Triton adds them to every kernel; they are null for a kernel that needs no scratch memory
_OVERLAP = ctypes.create_string_buffer(struct.pack("I4xI60x", 6, 1))  # the attribute of a dependent launch
_MAP_BYTES = 128


@cache
def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@cache
def _function(compiled: Any, device: int) -> ctypes.c_void_p:
    load = triton.runtime.driver.active.utils.load_binary
    return ctypes.c_void_p(load(compiled.name, compiled.kernel, compiled.metadata.shared, device)[1])


def _parameters(kinds: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each leaf of the arguments with its type, such as i32, or "constexpr" for one that was compiled in."""
    for kind, value in zip(kinds, values, strict=True):
        yield from _parameters(kind, value) if isinstance(kind, tuple) else ((kind, value),)


def _tensor_map(shape: Sequence[int], row_step: int, layout: dict[str, Any]) -> Callable[[int], bytes | None]:
    """From a matrix's address to the description of it that the copy engine reads, or None if the driver refuses."""
    itemsize, version = layout["elem_size"], ctypes.c_int()
    _driver().cuDriverGetVersion(ctypes.byref(version))
    # Drivers up to 13.1 set a bit that lets the engine fault on a small matrix. Later Tritons clear it too.
    mend = version.value <= 13010 and ((shape[0] - 1) * row_step + shape[1]) * itemsize < 128 << 10
    sizes, steps = struct.pack("2Q", *shape[::-1]), struct.pack("Q", row_step * itemsize)
    box, dense = struct.pack("2I", *layout["block_size"][::-1]), struct.pack("2I", 1, 1)

    @lru_cache(maxsize=512)  # a model's layers share their plans, and the allocator repeats its addresses
    def describe(address: int) -> bytes | None:
        space = ctypes.create_string_buffer(2 * _MAP_BYTES)
        start = -ctypes.addressof(space) % _MAP_BYTES
        unsigned, l2_lines = itemsize // 2, 2  # codes of the driver's: only bits are moved, 128 bytes at a time
        failed = _driver().cuTensorMapEncodeTiled(
            ctypes.byref(space, start), unsigned, 2, ctypes.c_void_p(address), sizes, steps, box, dense, 0,
            layout["swizzle"], l2_lines, 0,
        )  # fmt: skip
        if mend:
            space[start + 10] = bytes([space.raw[start + 10] & ~0x20])
        return None if failed else space.raw[start : start + _MAP_BYTES]

    return describe


def record(compiled: Any, device: int, programs: int, tensors: Sequence[Any], fixed: Sequence[Any]) -> Replay:
    """For a kernel that was compiled for `tensors`, some of them descriptors or None, and then `fixed`."""
    parameters = list(_parameters(list(compiled.src.signature.values()), [*tensors, *fixed]))
    parameters += [("u64", 0)] * _SCRATCH_POINTERS
    layouts = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    packed = _GRID.pack(programs, 1, 1, 32 * compiled.metadata.num_warps, 1, 1, compiled.metadata.shared)
    packed += struct.pack(_STREAM, 0, 0, 0) + bytes(8 * len(tensors))
    offsets, maps = [], []
    for slot, (kind, value) in enumerate(parameters):
        if kind.startswith("tensordesc"):  # a map, and then the sizes and strides
            place = slice(len(packed), len(packed) + _MAP_BYTES)
            maps.append((slot, place, _tensor_map(tuple(value.shape), value.strides[0], next(layouts))))
            offsets += [place.start, *range(place.stop, place.stop + 32, 8)]
            packed += bytes(_MAP_BYTES) + struct.pack("4q", *value.shape, *value.strides)
        elif kind != "constexpr" and slot < len(tensors):
            offsets.append(_GRID.size + struct.calcsize(_STREAM) + 8 * slot)
        elif kind != "constexpr":
            offsets.append(len(packed))
            packed += struct.pack("f4x" if kind == "fp32" else "q", value)  # an i32 is the first half of its i64
    buffer = ctypes.create_string_buffer(packed)
    view = memoryview(buffer).cast("B")
    pointers = (ctypes.c_void_p * len(offsets))(*(ctypes.addressof(buffer) + offset for offset in offsets))
    fill, start = struct.Struct(f"{_STREAM}{len(tensors)}Q").pack_into, _GRID.size
    launch, function, lock = _driver().cuLaunchKernelEx, _function(compiled, device), Lock()
    attributes, overlaps = ctypes.addressof(_OVERLAP), int(compiled.metadata.launch_pdl)

    def replay(stream: int, addresses: Sequence[int]) -> bool:
        with lock:
            fill(buffer, start, stream, attributes, overlaps, *addresses)
            for slot, place, describe in maps:
                if (described := describe(addresses[slot])) is None:
                    describe.cache_clear()  # type: ignore[attr-defined]
                    return False
                view[place] = described
            return launch(buffer, function, pointers, None) == 0

    return replay
