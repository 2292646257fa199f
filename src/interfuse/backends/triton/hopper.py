"""What the Gluon kernels share: a ring of tiles that one warp fills and the others read, and a product's way out."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from interfuse.backends.triton.codes import block_scales, peak_of, to_e4m3
from interfuse.backends.triton.tiles import locate, widen
from interfuse.formats import COARSE, STORES

BLOCKS = gl.constexpr(STORES[COARSE])

# These were renamed after Triton 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tensor:
    """Make none that go unused. Triton reuses their memory, and the GPU overwrites it when it switches processes."""
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(made.index(i), count=ARRIVALS)
    return made


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def pinned(x: gl.tensor) -> gl.tensor:
    """What follows from it is computed here. Moved ahead of a loop, it would make the loop spill registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def sums_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    """Of a product whose operands have `bits` bits."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.jit
def rows_of(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A value for each token, in the layout of the rows of another product."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.jit
def coarse_block(y: gl.tensor) -> gl.tuple:
    """Each row's scale as an FP8 block, and the values in units of it."""
    scale, inverse = block_scales(peak_of(y, 1, True), None, BLOCKS)
    return scale, y * inverse[:, None]


@gluon.constexpr_function
def _runs_layout(columns: int, run: int) -> gl.DistributedLinearLayout:
    """That of a product's sums, but with 4 or 8 neighbouring columns in each thread, where it has 2."""
    steps = (8, 4 if run == 4 else 16)
    registers = [[0, step] for step in (1, 2, 4, 16, 32, 64) if step < columns and step not in steps] + [[8, 0]]
    lanes, warps = [[0, steps[0]], [0, steps[1]], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [64, columns])


@gluon.jit
def store_product(
    out: gl.tensor, strides: gl.tuple, scales: gl.tensor, scale_step: gl.tensor, at: gl.tuple, first: gl.tensor,
    end: gl.tensor, y: gl.tensor, DTYPE: gl.constexpr,
) -> None:  # fmt: skip
    """Write a warp group's product in DTYPE, or, given a pointer to token 0's scale, each row of that as an FP8 block.

    It holds the tokens from `first`, of which those before `end` exist. `at` has the coordinates that lead a token's.
    Threads trade columns before they write, so that they fill whole sectors of memory.
    """
    y = gl.convert_layout(y.to(DTYPE), _runs_layout(y.shape[1], 4))
    if scales is not None:
        scale, y = coarse_block(widen(y))
        y = gl.convert_layout(to_e4m3(y, True), _runs_layout(y.shape[1], 8))
    token = first + gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None]
    column = gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
    gl.store(locate(out, strides, at + (token,), column), y, token < end)
    if scales is not None:
        gl.store(scales + token.to(gl.int64) * scale_step, rows_of(scale, y)[:, None], token < end)
