"""How a warp group of Hopper's matmul finishes its sums and sends them out.

They leave in chunks, through a ring of buffers in which a residual or a rotary table may have arrived.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from interfuse.backends.triton.activation import activate_product
from interfuse.backends.triton.adaln import add_gated
from interfuse.backends.triton.hopper import barrier, coarse_block, pinned, rows_of, sums_layout, tma_load, tma_store
from interfuse.backends.triton.hopper_sums import HALF, SLAB
from interfuse.backends.triton.tiles import widen

CHUNK, RING = gl.constexpr(32), gl.constexpr(4)  # columns finished at a time, and buffers that they leave through


@gluon.jit
def _chunks(half: gl.tensor) -> gl.tuple:
    """Four runs of CHUNK columns. Each thread keeps the values it has."""
    LAYOUT: gl.constexpr = sums_layout(CHUNK, 16)
    even, odd = gl.split(gl.permute(gl.reshape(half, (SLAB, 2, 2, CHUNK)), (0, 3, 1, 2)))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return [gl.convert_layout(chunk, LAYOUT, assert_trivial=True) for chunk in (first, second, third, fourth)]


@gluon.jit
def _pairs(y: gl.tensor) -> gl.tuple:
    """The even and the odd columns, which each thread has both of."""
    return gl.split(gl.reshape(y, (SLAB, y.shape[1] // 2, 2)))


@gluon.jit
def _across(vectors: gl.tensor, half: gl.tensor, START: gl.constexpr, like: gl.tensor) -> gl.tensor:
    """A value for each column, from shared memory. `half` counts through all groups."""
    return vectors.index(half).slice(START, like.shape[1]).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _scale_and_bias(sums: gl.tensor, affine: gl.tuple, half: gl.tensor, START: gl.constexpr) -> gl.tensor:
    """`affine` has a scale for each row, and a scale and a bias for each column. Any may be None."""
    y = sums.to(gl.float32)
    if affine[0] is not None:
        y *= rows_of(affine[0], sums)[:, None]
    if affine[1] is not None:
        y *= _across(affine[1], half, START, y)
    if affine[2] is not None:
        y += _across(affine[2], half, START, y)
    return y


@gluon.jit
def _finish(
    sums: gl.tensor, others: gl.tensor, affine: gl.tuple, group: gl.tensor, half: gl.tensor, START: gl.constexpr,
    JOB: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Some columns of one half, up to their activation. If that is gated, `others` are those of the second half."""
    y = _scale_and_bias(sums, affine, 2 * group + half, START)
    up = _scale_and_bias(others, affine, 2 * group + 1, START) if JOB.gated else y
    return activate_product(y, up, JOB)


@gluon.jit
def _await_buffers(BUSY: gl.constexpr) -> None:
    """Until all but the last BUSY that were sent are free."""
    tma.store_wait(BUSY)
    barrier()


@gluon.jit
def _send(y: gl.tensor, out: gl.tensor, top: gl.tensor, first: gl.tensor, buffer: gl.tensor) -> None:
    buffer.store(y.to(out.dtype))
    fence_async_shared()
    barrier()
    tma_store(out, [top, first], buffer)


@gluon.jit
def _fetch(matrix: gl.tensor, top: gl.tensor, first: gl.tensor, staging: gl.tuple, slot: gl.tensor) -> None:
    mbarrier.expect(staging[1].index(slot), matrix.block_type.nbytes)
    tma_load(matrix, [top, first], staging[1].index(slot), staging[0].index(slot))


@gluon.jit
def fill_ring(matrix: gl.tensor, top: gl.tensor, first: gl.tensor, staging: gl.tuple, group: gl.tensor) -> None:
    _await_buffers(0)
    for i in gl.static_range(RING):
        _fetch(matrix, top, first + i * CHUNK, staging, group * RING + i)


@gluon.jit
def send_half(
    left: gl.tensor, right: gl.tensor, affine: gl.tuple, residual: gl.tensor, gate: gl.tensor, gate_strides: gl.tuple,
    tokens: gl.tuple, out: gl.tensor, top: gl.tensor, start: gl.tensor, width: gl.tensor, staging: gl.tuple,
    group: gl.tensor, half: gl.tensor, JOB: gl.constexpr,
) -> None:  # fmt: skip
    """Triton traces a loop's body twice for each loop around it, but a function only once."""
    buffers, arrived = staging[:2]
    sums, others = _chunks(left), _chunks(right)
    for i in gl.static_range(RING):
        first, slot = start + i * CHUNK, group * RING + i
        y = _finish(sums[i], others[i], affine, group, half, i * CHUNK, JOB)
        if residual is None:
            _await_buffers(RING - 1)
        else:
            at, valid, live = tokens
            mbarrier.wait(arrived.index(slot), half)
            before = widen(buffers.index(slot).load(y.type.layout))
            column = first + gl.arange(0, CHUNK, gl.SliceLayout(0, y.type.layout))[None, :]
            y = add_gated(before, y, gate, gate_strides, at, column, (column < width) & live, valid, JOB.limit)
        _send(y, out, top, first, buffers.index(slot))
        if residual is not None and half == (1 if i == 0 else 0):  # the buffer before this one is free again
            _await_buffers(1)
            _fetch(residual, top, first + (RING - 1) * CHUNK, staging, group * RING + (i + RING - 1) % RING)


@gluon.jit
def send_codes(
    left: gl.tensor, right: gl.tensor, affine: gl.tuple, out: gl.tensor, scales: gl.tensor, step: gl.tensor,
    top: gl.tensor, first: gl.tensor, end: gl.tensor, buffer: gl.tensor, group: gl.tensor, half: gl.tensor,
    JOB: gl.constexpr,
) -> None:  # fmt: skip
    """Each row of a half as an FP8 block. The codes go in pairs, since Triton would move single bytes one by one."""
    scale, y = coarse_block(_finish(left, right, affine, group, half, 0, JOB))
    codes = gl.inline_asm_elementwise("cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;", "=h,r,r", _pairs(y), gl.int16, True, 1)
    _await_buffers(0)
    _send(codes, out, top, first // 2, buffer)
    token = pinned(top) + gl.arange(0, SLAB, scale.type.layout)
    gl.store(scales + token.to(gl.int64) * step + first // HALF, scale, token < end)


@gluon.jit
def _head(sums: gl.tensor, affine: gl.tuple, half: gl.tensor, eps: gl.tensor) -> gl.tuple:
    """In chunks, and normed but for the weight."""
    y = _scale_and_bias(sums, affine, half, 0)
    return _chunks(y * gl.rsqrt(gl.sum(y * y, 1) * (1 / HALF) + eps)[:, None])


@gluon.jit
def _turned(y: gl.tensor, norms: gl.tensor, which: gl.tensor, START: gl.constexpr, turns: gl.tensor) -> gl.tensor:
    a, b = _pairs(y * _across(norms, which, START, y))
    cos, sin = _pairs(turns.to(gl.float16, bitcast=True).to(gl.float32))
    turned = gl.reshape(gl.join(a * cos - b * sin, a * sin + b * cos), y.shape)
    return gl.convert_layout(turned, y.type.layout, assert_trivial=True).to(turns.dtype)


@gluon.jit
def send_heads(
    left: gl.tensor, right: gl.tensor, affine: gl.tuple, heads: gl.tuple, phase: gl.tensor, out: gl.tensor,
    top: gl.tensor, firsts: gl.tuple, staging: gl.tuple, group: gl.tensor,
) -> None:  # fmt: skip
    """Both halves, each a head of q or of k, normed and turned by the table in the ring."""
    buffers, arrived, norms = staging[0], staging[1], staging[4]
    held = ()  # type: gl.tuple
    first, second = _head(left, affine, 2 * group, heads.eps), _head(right, affine, 2 * group + 1, heads.eps)
    which = [2 * group + (start >= heads.k) for start in firsts]
    for i in gl.static_range(RING):
        buffer = buffers.index(group * RING + i)
        mbarrier.wait(arrived.index(group * RING + i), phase)
        turns = buffer.load(first[i].type.layout)
        held += (_turned(second[i], norms, which[1], i * CHUNK, turns),)
        _send(_turned(first[i], norms, which[0], i * CHUNK, turns), out, top, firsts[0] + i * CHUNK, buffer)
    for i in gl.static_range(RING):
        _await_buffers(RING - 1)
        _send(held[i], out, top, firsts[1] + i * CHUNK, buffers.index(group * RING + i))
