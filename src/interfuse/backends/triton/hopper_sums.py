"""How Hopper's matmul sums a tile: one warp feeds three warp groups, which share each tile of the weight.

A large matmul holds an H100 at its power limit, so its speed follows the energy spent moving operands. Tiles of
192 x 256, which plain Triton cannot express, and a path through them that finds the L2 warm, read a quarter less from
device memory than cuBLAS does. The last rows may go in tiles of 128 x 256, so that all processors end together.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from interfuse.backends.triton.hopper import advance, rows_of, sums_layout, tma_load
from interfuse.backends.triton.tiles import near_inverse

GROUPS, SLAB, HALF = gl.constexpr(3), gl.constexpr(64), gl.constexpr(128)  # a group sums SLAB tokens by 2 * HALF
STAGES, DEPTH_BYTES = gl.constexpr(3), 128
BAND = gl.constexpr(12)  # rows of tiles that are worked through together
SHALLOW_BYTES = gl.constexpr(4096)  # of a row of x, up to which the L2 has room for a band of twice as many
RUN = gl.constexpr(8)  # block scales of a row that are loaded and compared together


@gluon.jit
def tiles_across(extent: gl.tuple, JOB: gl.constexpr) -> gl.tensor:
    """`extent` counts the rows of tall tiles and of short ones, and then has the result's width and the depth."""
    return gl.cdiv(extent[2], HALF if JOB.gated else 2 * HALF)


@gluon.jit
def place_tile(tile: gl.tensor, extent: gl.tuple, JOB: gl.constexpr) -> gl.tuple:
    """A tile's first token, the first weight row of each half, and whether it is short.

    Each band starts where the last one ended.
    """
    STEP: gl.constexpr = HALF if JOB.gated else 2 * HALF
    across = tiles_across(extent, JOB)
    is_short = tile >= extent[0] * across
    above = gl.where(is_short, extent[0], 0)
    tile -= above * across
    rows = gl.where(extent[3] * (1 if JOB.coded else 2) <= SHALLOW_BYTES, 2 * BAND, BAND)
    band, within = tile // (rows * across), tile % (rows * across)
    height = gl.minimum(gl.where(is_short, extent[1], extent[0]) - band * rows, rows)
    first = gl.where(band % 2 == 0, within // height, across - 1 - within // height) * STEP
    top = (above * GROUPS + (band * rows + within % height) * gl.where(is_short, GROUPS - 1, GROUPS)) * SLAB
    return top, (first, first + (extent[2] if JOB.gated else HALF)), is_short


@gluon.jit
def _in_order(step: gl.tensor, steps: gl.tensor, backwards: gl.tensor) -> gl.tensor:
    """Every other tile goes backwards: the end of x that the last tile read is the one still in the L2."""
    return gl.where(backwards == 1, steps - 1 - step, step)


@gluon.jit
def feed(x: gl.tensor, weight: gl.tensor, pipe: gl.tuple, extent: gl.tuple, JOB: gl.constexpr) -> None:
    x_tiles, weight_tiles, full, empty = pipe
    DEPTH: gl.constexpr = x.block_type.shape[1]
    BYTES: gl.constexpr = GROUPS * x.block_type.nbytes + 2 * weight.block_type.nbytes
    steps, stage, phase, backwards = gl.cdiv(extent[3], DEPTH), 0, 1, 0
    for tile in range(gl.program_id(0), (extent[0] + extent[1]) * tiles_across(extent, JOB), gl.num_programs(0)):
        top, firsts, is_short = place_tile(tile, extent, JOB)
        for step in range(steps):
            k = _in_order(step, steps, backwards) * DEPTH
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(full.index(stage), BYTES, pred=not is_short)
            mbarrier.expect(full.index(stage), BYTES - x.block_type.nbytes, pred=is_short)
            for group in gl.static_range(GROUPS):
                slab, used = x_tiles.index(stage * GROUPS + group), group < GROUPS - 1 or not is_short
                tma_load(x, [top + group * SLAB, k], full.index(stage), slab, pred=used)
            for half in gl.static_range(2):
                tma_load(weight, [firsts[half], k], full.index(stage), weight_tiles.index(stage * 2 + half))
            stage, phase = advance(stage, phase, STAGES)
        backwards ^= 1


@gluon.jit
def _places() -> gl.tensor:
    return gl.arange(0, RUN, gl.SliceLayout(0, sums_layout(RUN, 8)))[None, :]


@gluon.jit
def _load_run(rows: gl.tensor, start: gl.tensor, steps: gl.tensor, backwards: gl.tensor) -> gl.tensor:
    """`rows` points to each row's scales."""
    step = _in_order(gl.minimum(start + _places(), steps - 1), steps, backwards)
    return gl.load(rows_of(rows, step)[:, None] + step)


@gluon.jit
def first_runs(rows: gl.tensor, steps: gl.tensor, backwards: gl.tensor) -> gl.tuple:
    """For an x that has a scale for each step."""
    return rows, _load_run(rows, 0, steps, backwards), _load_run(rows, 1, steps, backwards)


@gluon.jit
def _scale_at(run: gl.tensor, place: gl.tensor) -> gl.tensor:
    return gl.sum(gl.where(_places() == place, run, 0.0), 1)


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a | b


@gluon.jit
def _changes_in(run: gl.tensor, unit: gl.tensor) -> gl.tensor:
    """A bit for each step of a run at which some row's unit may change: into a scale that differs, or out of it."""
    return gl.reduce(gl.reshape(gl.where(run != unit[:, None], 3 << _places(), 0), (run.numel,)), 0, _either)


@gluon.jit
def _change_unit(unit: gl.tensor, least: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """The factor for the sums so far, their new unit, and the least that they may take from now on.

    A block that is far smaller than an earlier one counts for nothing either way, and the sums must not overflow.
    """
    least = gl.maximum(least, unit * 2.0**-60)
    new_unit = gl.maximum(scale, least, propagate_nan=tl.PropagateNan.ALL)
    return unit * near_inverse(new_unit), new_unit, least


@gluon.jit
def _step(
    left: gl.tensor, right: gl.tensor, pipe: gl.tuple, position: gl.tuple, group: gl.tensor, is_short: gl.tensor,
    ADDS: gl.constexpr = True,
) -> gl.tuple:  # fmt: skip
    """A group's two halves of a tile after one more step of the depth, and its new position in the ring."""
    x_tiles, weight_tiles, full, empty = pipe
    stage, phase = position
    mbarrier.wait(full.index(stage), phase)
    slab = x_tiles.index(stage * GROUPS + group)
    left = warpgroup_mma(slab, weight_tiles.index(stage * 2).permute((1, 0)), left, use_acc=ADDS, is_async=True)
    right = warpgroup_mma(slab, weight_tiles.index(stage * 2 + 1).permute((1, 0)), right, use_acc=ADDS, is_async=True)
    left, right = warpgroup_mma_wait(0, (left, right))
    mbarrier.arrive(empty.index(stage))
    if is_short and group == 0:  # for the last group, which has left once the short tiles begin
        mbarrier.arrive(empty.index(stage))
    return left, right, advance(stage, phase, STAGES)


@gluon.jit
def begin_tile(pipe: gl.tuple, position: gl.tuple, group: gl.tensor, is_short: gl.tensor) -> gl.tuple:
    """A group's two halves of a tile after its first step, and the new position."""
    SUMS: gl.constexpr = sums_layout(HALF, pipe[0].dtype.primitive_bitwidth)
    unused = gl.zeros((SLAB, HALF), gl.int32 if pipe[0].dtype == gl.int8 else gl.float32, SUMS)
    return _step(unused, unused, pipe, position, group, is_short, False)


@gluon.jit
def finish_tile(
    left: gl.tensor, right: gl.tensor, pipe: gl.tuple, position: gl.tuple, steps: gl.tensor, group: gl.tensor,
    is_short: gl.tensor, runs: gl.tuple, backwards: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """The halves after the other steps, each row's unit if there are `first_runs`, and the new position.

    There are no registers for a second set of sums. So a row's stay in the tensor cores, in units of its latest scale,
    and are converted when that changes. Doing so at every step takes a fifth longer; coarse scales seldom need it.
    """
    unit = 1.0
    if runs is None:
        for _ in range(1, steps):
            left, right, position = _step(left, right, pipe, position, group, is_short)
    else:
        block_scales, head, coming = runs
        unit = _scale_at(head, 0)
        least = gl.full_like(unit, 2.0**-126)
        for start in range(1, steps, RUN):
            run, changes = coming, _changes_in(coming, unit)
            coming = _load_run(block_scales, start + RUN, steps, backwards)
            for place in range(gl.minimum(steps - start, RUN)):
                if changes >> place & 1:
                    carry, unit, least = _change_unit(unit, least, _scale_at(run, place))
                    left, right = left * rows_of(carry, left)[:, None], right * rows_of(carry, left)[:, None]
                left, right, position = _step(left, right, pipe, position, group, is_short)
    return left, right, unit, position
