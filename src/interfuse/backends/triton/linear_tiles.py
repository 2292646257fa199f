"""Which tile a matmul takes, if it is worth taking from torch at all."""

from typing import NamedTuple

import torch

from interfuse.backends.layout import Ints
from interfuse.backends.triton import has_hopper_kernels, launch
from interfuse.backends.triton.launch import cdiv
from interfuse.formats import FORMATS


class Tile(NamedTuple):
    """It is `tokens` by 2 * `half`. With SwiGLU its halves are the gate and the up projection of the same columns."""

    tokens: int
    half: int
    depth: int
    warps: int
    stages: int = 3


LARGE = Tile(128, 64, 64, warps=8)  # within 64 KB of shared memory
PAIRED = Tile(128, 64, 64, warps=4)  # two fit an NVIDIA processor, if no registers go to block scales
SMALL = Tile(64, 32, 128, warps=4)  # for too few tokens to fill the GPU otherwise
DEEP = Tile(64, 32, 256, warps=4, stages=4)  # the same on Hopper, which has room to hide the latency of memory
MEDIUM = Tile(64, 64, 128, warps=4, stages=4)  # two to a Hopper processor
HOPPER = Tile(192, 128, 128, warps=4)  # has a kernel of its own

# Costs on an H100, as bytes of depth that take as long: of moving a byte for each result, less an epilogue's time, and
# of the start of torch's FP8 matmul, for one wave of tiles.
PASS_DEPTH, LAUNCH_DEPTH = 100, 700
BLOCK_PRODUCTS = 2e10  # that ours sums with block scales in the 0.1 ms that the host takes to start torch's


def stack_tiles(count: int, across: int, processors: int) -> tuple[float, int, int]:
    """The rows of tall and of short Hopper tiles that cover `count` tokens soonest, led by that time in tall tiles."""

    def cover(tall: int) -> tuple[float, int, int]:
        short = max(0, cdiv(count - tall * HOPPER.tokens, 128))
        return launch.waves(tall * across, (tall + short) * across, processors), tall, short

    most = cdiv(count, HOPPER.tokens)
    return min(map(cover, range(most, max(-1, most - 3 * cdiv(processors, across)), -1)), key=lambda found: found[0])


def choose_tile(
    device: torch.device, count: int, weight: Ints, format: str | None, saves: float, is_mixed: bool
) -> Tile | None:
    """For `count` tokens and a weight of this shape; None where torch's matmul and a second pass are faster.

    That pass would move `saves` bytes for each element of the product. A mixed matmul has blocks only in x.
    """
    (rows, depth), element, processors = weight, format and FORMATS[format].element, launch.processors(device)
    on_hopper = has_hopper_kernels(launch.target_of(device))

    def tiles(tile: Tile) -> int:
        return cdiv(count, tile.tokens) * cdiv(rows, 2 * tile.half)

    # torch's would take longer to launch than these take to run.
    if format == "fp8_block" and on_hopper:
        return MEDIUM if count * rows * depth <= BLOCK_PRODUCTS else None
    if element == "e4m3" and on_hopper and tiles(DEEP) <= processors:
        return DEEP
    if element == "e4m3" and on_hopper and tiles(MEDIUM) <= 2 * processors and depth <= 8192:
        return MEDIUM
    if is_mixed or element == "int8" or (element == "e4m3" and not launch.nvidia_arch(device)):  # torch has none
        if 4 * tiles(HOPPER) < processors:
            return DEEP if on_hopper else SMALL
        pairs = not is_mixed and launch.nvidia_arch(device) not in (0, 100)  # sm_100 would spill registers
        return HOPPER if on_hopper else PAIRED if pairs else LARGE
    # torch has more tile shapes to choose from, so a last wave that is partly idle soon costs all there is to gain. In
    # 16 bits with no pass to save, the gain is in energy, and shows only in a deep matmul. In FP8 it is also host time.
    fewest = 1 if element else 2 if saves or depth >= 3072 else 12
    waves = max(stack_tiles(count, cdiv(rows, 2 * HOPPER.half), processors)[0], fewest)
    useful = count * rows / (waves * processors * HOPPER.tokens * 2 * HOPPER.half)
    gain = 1 + min((saves * PASS_DEPTH + bool(element) * LAUNCH_DEPTH / waves) / (depth * (1 if element else 2)), 0.25)
    return HOPPER if on_hopper and useful * gain >= (0.88 if element else 0.9) else None
