"""Launch settings, and launching."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from json import JSONDecodeError
from math import gcd
from typing import Any

import torch
import triton

from interfuse.backends import INTERCEPTOR, Kernel
from interfuse.backends.triton import target_name
from interfuse.backends.triton.rehearsal import is_rehearsing
from interfuse.backends.triton.replay import KNOWN_LAYOUT, Replay, record

# Registers per thread at the launch of a Gluon kernel. Its feeding warp then gives its share away.
HOPPER_OPTIONS = {"num_warps": 4, "maxnreg": 128}
_OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}  # checks that would be traced only to be dropped
SHORT_COST = 0.7  # the time of a Gluon kernel's tile of 128 tokens, as a share of one of 192


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def target_of(device: torch.device) -> str:
    return target_name(device) if device.type == "cuda" else "interpreter"


def nvidia_arch(device: torch.device) -> int:
    """Such as 90, or 0 for another maker's."""
    target = target_of(device)
    return int(target[3:]) if target.startswith("sm_") else 0


def has_copy_engine(device: torch.device) -> bool:
    return nvidia_arch(device) >= 90


def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def waves(tall: int, tiles: int, processors: int) -> float:
    """The time, in tall tiles, of `tiles` that begin with `tall` tall ones and end in short ones."""
    tall_waves = cdiv(tall, processors)
    return tall_waves + SHORT_COST * (cdiv(tiles, processors) - tall_waves)


def warps_for(elements: int, per_thread: int, device: torch.device) -> int:
    """The power of two of warps that gives each thread about `per_thread` elements of a tile."""
    lanes = 64 if target_of(device).startswith("gfx9") else 32
    return min(next_power_of_2(cdiv(elements, lanes * per_thread)), 16)


@contextmanager
def _blaming_the_cache() -> Iterator[None]:
    """Triton's own errors do not say which folder is at fault."""
    try:
        yield
    except (OSError, JSONDecodeError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "kernel image" not in str(error):
            raise
        raise RuntimeError(
            f"Triton's cache in {triton.knobs.cache.dir} is damaged or cannot be written ({error}); "
            "delete it, or set TRITON_CACHE_DIR to another folder"
        ) from error


def launcher(
    kernel: Any, programs: int, device: torch.device, options: dict[str, int],
    wrap: Callable[[Sequence[Any]], Sequence[Any]] = tuple, **arguments: object,
) -> Kernel:  # fmt: skip
    """Bind all but a kernel's leading arguments, which are its tensors. `wrap` may turn some into descriptors."""
    fixed = tuple(arguments[name] for name in kernel.arg_names[-len(arguments) :])
    on_gpu, index = device.type == "cuda", device.index
    replays: dict[object, Replay] = {}
    current_stream: Any = triton.runtime.driver.active.get_current_stream if on_gpu else None
    only_gpu = torch.cuda.device_count() == 1
    options = _OPTIONS | ({"launch_pdl": True} if nvidia_arch(device) >= 90 else {}) | options

    def launch(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
        if intercept := INTERCEPTOR.get():
            intercept(launch, tensors, addresses)
            return
        # Triton compiles for the 16-byte alignment of each pointer. All else it looks at is fixed by the plan.
        alignment = gcd(16, *addresses) == 16 or tuple([address & 15 == 0 for address in addresses])
        replay = replays.get(alignment)
        if replay and (only_gpu or torch.cuda.current_device() == index) and replay(current_stream(index), addresses):
            return
        tensors = wrap(tuple(tensors))
        with torch.cuda.device(device) if on_gpu else nullcontext(), _blaming_the_cache():
            if is_rehearsing():
                kernel.run(*tensors, *fixed, **options, grid=None, warmup=True)
                return
            if on_gpu and KNOWN_LAYOUT and alignment not in replays:
                compiled = kernel.run(*tensors, *fixed, **options, grid=None, warmup=True)
                replay = replays[alignment] = record(compiled, index, programs, tensors, fixed)
            if not (replay and replay(current_stream(index), addresses)):
                # If the driver refused, Triton will make this thread a context or raise the error.
                kernel[(programs,)](*tensors, *fixed, **options)

    return launch


def run_on(kernel: Kernel, *tensors: torch.Tensor | None) -> object:
    return kernel(tensors, [0 if tensor is None else tensor.data_ptr() for tensor in tensors])
