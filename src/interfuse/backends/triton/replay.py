"""Launching a compiled kernel through the CUDA driver, from arguments that were packed once.

Triton inspects every argument on every launch, which takes several times as long as the launch itself. This relies on
how Triton lays out a kernel's parameters, so it is used only with the versions in which that is known.
"""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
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
_STREAM = "Q16x"  # and no launch attributes
_SCRATCH_POINTERS = 2  # Triton adds them to every kernel; they are null for a kernel that needs no scratch memory


@cache
def _driver_launch() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuLaunchKernelEx


def _parameters(kinds: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each leaf of the arguments with its type, such as i32, or "constexpr" for one that was compiled in."""
    for kind, value in zip(kinds, values, strict=True):
        yield from _parameters(kind, value) if isinstance(kind, tuple) else ((kind, value),)


def record(compiled: Any, programs: int, tensor_count: int, fixed: Sequence[Any]) -> Replay:
    """For a kernel that has been launched with `tensor_count` tensors, or None for some, and then `fixed`."""
    parameters = list(_parameters(list(compiled.src.signature.values()), [0] * tensor_count + list(fixed)))
    parameters += [("u64", 0)] * _SCRATCH_POINTERS
    packed = _GRID.pack(programs, 1, 1, 32 * compiled.metadata.num_warps, 1, 1, compiled.metadata.shared)
    packed += struct.pack(_STREAM, 0)
    offsets = []
    for kind, value in parameters:
        if kind == "constexpr":
            packed += bytes(8)
        else:
            offsets.append(len(packed))
            packed += struct.pack("f4x" if kind == "fp32" else "q", value)  # an i32 is the first half of its i64
    buffer = ctypes.create_string_buffer(packed)
    pointers = (ctypes.c_void_p * len(offsets))(*(ctypes.addressof(buffer) + offset for offset in offsets))
    fill, start = struct.Struct(f"{_STREAM}{tensor_count}Q").pack_into, _GRID.size
    launch, function, lock = _driver_launch(), ctypes.c_void_p(compiled.function), Lock()

    def replay(stream: int, addresses: Sequence[int]) -> bool:
        with lock:
            fill(buffer, start, stream, *addresses)
            return launch(buffer, function, pointers, None) == 0

    return replay
