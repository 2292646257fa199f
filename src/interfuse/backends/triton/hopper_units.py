"""How Hopper's matmul takes an x with a scale for each step of the depth.

There are no registers for a second set of sums. So a row's sums stay in the tensor cores, in units of its latest scale,
and are converted when that changes. Doing so at every step takes a seventh longer; coarse scales seldom need it.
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
def load_run(rows: gl.tensor, start: gl.tensor, steps: gl.tensor, backwards: gl.tensor) -> gl.tensor:
    """`rows` points to each row's scales."""
    step = in_order(gl.minimum(start + _places(), steps - 1), steps, backwards)
    return gl.load(rows_of(rows, step)[:, None] + step)


@gluon.jit
def scale_at(run: gl.tensor, place: gl.tensor) -> gl.tensor:
    return gl.sum(gl.where(_places() == place, run, 0.0), 1)


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a | b


@gluon.jit
def changes_in(run: gl.tensor, unit: gl.tensor) -> gl.tensor:
    """A bit for each step of a run at which some row's unit may change: into a scale that differs, or out of it."""
    return gl.reduce(gl.reshape(gl.where(run != unit[:, None], 3 << _places(), 0), (run.numel,)), 0, _either)


@gluon.jit
def change_unit(unit: gl.tensor, least: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """The factor for the sums so far, their new unit, and the least that they may take from now on.

    A block that is far smaller than an earlier one counts for nothing either way, and the sums must not overflow.
    """
    least = gl.maximum(least, unit * 2.0**-60)
    new_unit = gl.maximum(scale, least, propagate_nan=tl.PropagateNan.ALL)
    return unit * near_inverse(new_unit), new_unit, least
