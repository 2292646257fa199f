"""Launching a kernel again without Triton's per-call argument inspection, which alone takes 15 microseconds."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from operator import or_
from typing import Any

import torch
import triton
from packaging.version import Version
from torch import Tensor

from interfuse.backends import Kernel
from interfuse.backends.triton import target_name

# A compiled kernel's `run` is not a public interface; its arguments are known for these versions. AMD's compiler also
# specialises on the size of a tensor's storage, which a plan does not record.
_CAN_REPLAY = Version(triton.__version__).release < (3, 10) and not torch.version.hip


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def target_of(device: torch.device) -> str:
    return target_name(device) if device.type == "cuda" else "interpreter"


def warps_for(elements: int, per_thread: int, device: torch.device) -> int:
    """The power of two of warps that gives each thread about `per_thread` elements of a tile."""
    lanes = 64 if target_of(device).startswith("gfx9") else 32
    return min(next_power_of_2(cdiv(elements, lanes * per_thread)), 16)


def has_dependent_launch(device: torch.device) -> bool:
    """Whether a kernel can be scheduled while the one before it drains (Hopper and later)."""
    target = target_of(device)
    return PDL and target.startswith("sm_") and int(target[3:]) >= 90


PDL = False


def launcher(kernel: Any, programs: int, device: torch.device, num_warps: int, **arguments: object) -> Kernel:
    """Bind everything but a kernel's leading pointer arguments."""
    early = arguments["EARLY"] = has_dependent_launch(device)
    fixed = tuple(arguments[name] for name in kernel.arg_names[-len(arguments) :])
    options = {"num_warps": num_warps, "enable_fp_fusion": True} | ({"launch_pdl": True} if early else {})
    on_gpu, index = device.type == "cuda", device.index
    replays: dict[object, tuple[Callable[..., None], Any, Any]] = {}
    current_stream: Any = triton.runtime.driver.active.get_current_stream if on_gpu else None
    only_gpu = torch.cuda.device_count() == 1

    def launch(tensors: Sequence[Tensor | None], addresses: Sequence[int]) -> None:
        # Triton compiles for the 16-byte alignment of each pointer. All else it looks at is fixed by the plan.
        alignment = reduce(or_, addresses) & 15 and tuple([address & 15 == 0 for address in addresses])
        replay = replays.get(alignment)
        if replay is not None and (only_gpu or torch.cuda.current_device() == index):
            run, function, metadata = replay
            run(programs, 1, 1, current_stream(index), function, metadata, None, None, None, *addresses, *fixed)
            return
        with torch.cuda.device(device) if on_gpu else nullcontext():
            compiled = kernel[(programs,)](*tensors, *fixed, **options)
        if on_gpu and _CAN_REPLAY:
            replays[alignment] = compiled.run, compiled.function, compiled.packed_metadata

    return launch
