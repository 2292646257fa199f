"""What a warp group of Hopper's attention does with each tile of keys and values, in 8 bits and in 16.

Both return the weighted sums of a block of queries, the totals of their weights, and the new position in the ring.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from interfuse.backends.triton.attention import QUERIES, packed, weigh
from interfuse.backends.triton.attention_codes import TILE
from interfuse.backends.triton.hopper import advance, pinned, rows_of, sums_layout


@gluon.jit
def _zeros(COLUMNS: gl.constexpr, BITS: gl.constexpr) -> gl.tensor:
    return gl.zeros((QUERIES, COLUMNS), gl.float32, sums_layout(COLUMNS, BITS))


@gluon.jit
def _as_left(weights: gl.tensor, sums: gl.tensor, BITS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights, gl.DotOperandLayout(0, sums.type.layout, 32 // BITS), assert_trivial=True)


@gluon.jit
def _first_columns(count: gl.tensor, SCORES: gl.constexpr) -> gl.tensor:
    """A mask. A thread's own part of a column's number goes to the right, or each number would take a register."""
    column = gl.arange(0, TILE, gl.SliceLayout(0, SCORES))[None, :]
    return (column & ~6) < pinned(count) - (column & 6)


@gluon.jit
def _step_in_8_bits(
    queries: gl.tensor, ring: gl.tuple, ones: gl.tensor, scale: gl.tensor, k_scale: gl.tensor, exists: gl.tensor,
    state: gl.tuple,
) -> gl.tuple:  # fmt: skip
    """The probabilities are summed by a matmul with ones, since they exist only as codes."""
    keys, values, full, empty = ring
    levels, sums, totals, stage, phase = state
    mbarrier.wait(full.index(stage), phase)
    scores = warpgroup_mma(queries, keys.index(stage).permute((1, 0)), _zeros(TILE, 8).to(gl.int32), use_acc=False)
    codes, carry, levels = weigh(scores, scale * k_scale, exists, levels)
    weights = packed(_as_left(codes, sums, 8))
    product = warpgroup_mma(weights, values.index(stage).permute((1, 0)), sums, use_acc=False, is_async=True)
    total = warpgroup_mma(
        _as_left(weights, totals, 8), ones.permute((1, 0)), _zeros(8, 8), use_acc=False, is_async=True
    )
    product, total = warpgroup_mma_wait(0, (product, total))
    mbarrier.arrive(empty.index(stage))
    sums, totals = sums * rows_of(carry, sums)[:, None] + product, totals * rows_of(carry, totals)[:, None] + total
    return (levels, sums, totals) + advance(stage, phase, keys.shape[0])


@gluon.jit
def sums_in_8_bits(
    queries: gl.tensor, ring: gl.tuple, position: gl.tuple, count: gl.tensor, tiles: gl.tensor, ones: gl.tensor,
    q_scale: gl.tensor, k_scales: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """The tiles arrive from last to first."""
    SCORES: gl.constexpr = sums_layout(TILE, 8)
    lowest = gl.full((QUERIES,), float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    state = ((lowest, lowest), _zeros(queries.shape[1], 8), _zeros(8, 8)) + position
    exists, last_scale = _first_columns(count - (tiles - 1) * TILE, SCORES), k_scales + (tiles - 1)
    state = _step_in_8_bits(queries, ring, ones, q_scale, gl.load(last_scale), exists, state)
    for step in range(1, tiles):  # unless the step is pinned, a 64-bit counter and pointer take registers
        state = _step_in_8_bits(queries, ring, ones, q_scale, gl.load(last_scale - pinned(step)), None, state)
    one_column, _ = gl.split(gl.reshape(state[2], (QUERIES, 4, 2)))  # they are all alike, and the rest compile away
    return state[1], rows_of(gl.max(one_column, 1), state[1]), state[3:]


@gluon.jit
def _own_totals(weights: gl.tensor) -> gl.tensor:
    """Of each of the four threads that share a row."""
    return gl.sum(gl.sum(gl.reshape(weights, (QUERIES, TILE // 8, 4, 2)), 3), 1)


@gluon.jit
def sums_in_16_bits(
    queries: gl.tensor, ring: gl.tuple, position: gl.tuple, count: gl.tensor, tiles: gl.tensor, scale: gl.tensor,
    careful: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """Weights are relative to `level`. bf16 has the range to leave that at the first tile's highest score, which saves
    a third of the softmax. The sums overflow if a later score is some 80 higher, unless `careful` has it follow them.
    """
    SCORES: gl.constexpr = sums_layout(TILE, 16)
    keys, values, full, empty = ring
    stage, phase = position
    level = gl.full((QUERIES,), float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    sums, totals = _zeros(queries.shape[1], 16), _own_totals(_zeros(TILE, 16))
    rescaled = gl.where(careful, tiles, 1)
    for step in range(tiles):
        mbarrier.wait(full.index(2 * stage), phase)
        scores = warpgroup_mma(queries, keys.index(stage).permute((1, 0)), _zeros(TILE, 16), use_acc=False)
        mbarrier.arrive(empty.index(2 * stage))
        if queries.dtype == gl.float16 or step < rescaled:
            highest = gl.maximum(level, gl.max(scores, 1) * scale)
            level, carry = highest, gl.exp2(level - highest)
            sums, totals = sums * rows_of(carry, sums)[:, None], totals * rows_of(carry, totals)[:, None]
        if step == 0:  # the first tile's last keys come again in the next
            scores = gl.where(_first_columns(count - (tiles - 1) * TILE, SCORES), scores, float("-inf"))
        weights = gl.exp2(scores * scale - level[:, None])
        totals += _own_totals(weights)
        mbarrier.wait(full.index(2 * stage + 1), phase)
        sums = warpgroup_mma(_as_left(weights.to(values.dtype), sums, 16), values.index(stage), sums)
        mbarrier.arrive(empty.index(2 * stage + 1))
        stage, phase = advance(stage, phase, keys.shape[0])
    return sums, rows_of(gl.sum(totals, 1), sums), (stage, phase)
