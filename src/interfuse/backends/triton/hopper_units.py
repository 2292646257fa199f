"""How Hopper's matmul takes an x with a scale for each step of the depth.

There are no registers for a second set of sums. So a row's sums stay in the tensor cores, in units of its latest scale,
and are converted when that changes. Doing so at every step takes a seventh longer; coarse scales seldom need it.

The state is each row's unit, the least unit that it may take, a run of scales, and a bit for each step of that run at
which some row's unit may change.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from interfuse.backends.triton.hopper import rows_of, sums_layout
from interfuse.backends.triton.tiles import near_inverse

RUN = gl.constexpr(8)  # scales of a row that are loaded together: a sector, since the L1 is too small to keep it


@gluon.jit
def in_order(step: gl.tensor, steps: gl.tensor, backwards: gl.tensor) -> gl.tensor:
    """Every other tile goes backwards: the end of x that the last tile read is the one still in the L2."""
    return gl.where(backwards == 1, steps - 1 - step, step)


@gluon.jit
def _places() -> gl.tensor:
    return gl.arange(0, RUN, gl.SliceLayout(0, sums_layout(RUN, 8)))[None, :]


@gluon.jit
def _load_run(rows: gl.tensor, start: gl.tensor, steps: gl.tensor, backwards: gl.tensor) -> gl.tensor:
    step = in_order(gl.minimum(start + _places(), steps - 1), steps, backwards)
    return gl.load(rows_of(rows, step)[:, None] + step)


@gluon.jit
def _scale_at(run: gl.tensor, place: gl.tensor) -> gl.tensor:
    return gl.sum(gl.where(_places() == place, run, 0.0), 1)


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a | b


@gluon.jit
def first_units(rows: gl.tensor, steps: gl.tensor, backwards: gl.tensor) -> gl.tuple:
    """`rows` points to each row's scales."""
    run = _load_run(rows, 0, steps, backwards)
    unit = _scale_at(run, 0)
    return unit, gl.full_like(unit, 2.0**-126), run, gl.to_tensor(0)


@gluon.jit
def in_units_of_step(
    left: gl.tensor, right: gl.tensor, state: gl.tuple, rows: gl.tensor, step: gl.tensor, steps: gl.tensor,
    backwards: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """Two halves of sums, ready for a step's products to be added, and the new state."""
    unit, least, run, changes = state
    place = step % RUN
    if place == 0:
        bits = gl.where(run != unit[:, None], 3 << _places(), 0)  # into a scale that differs, and out of it
        changes = gl.reduce(gl.reshape(bits, (run.numel,)), 0, _either)
    if changes >> place & 1:
        # A block that is far smaller than an earlier one counts for nothing either way, and the sums must not overflow.
        least = gl.maximum(least, unit * 2.0**-60)
        new_unit = gl.maximum(_scale_at(run, place), least, propagate_nan=tl.PropagateNan.ALL)
        carry, unit = rows_of(unit * near_inverse(new_unit), left)[:, None], new_unit
        left, right = left * carry, right * carry
    if place == RUN - 1:
        run = _load_run(rows, step + 1, steps, backwards)
    return left, right, (unit, least, run, changes)
