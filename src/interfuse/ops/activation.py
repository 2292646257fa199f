"""Plain and gated activations."""

from torch import Tensor

from interfuse.dispatch import Op, Output
from interfuse.ops.checks import broadcasts, check_choice, check_dtype

KINDS = ("silu", "gelu", "gelu_tanh", "sigmoid")


def activation(x: Tensor, up: Tensor | None = None, *, kind: str = "silu", out: Tensor | None = None) -> Tensor:
    """`act(x) * up`, in fp32, rounded once to the dtype of x.

    Args:
        x, up: any strides, so they can be the halves of one projection in either order. One of them may broadcast
            against the other, as a gate per head does.
        kind: "silu", "gelu", "gelu_tanh" or "sigmoid".
        out: where to write. It may be x, up, or a slice of a larger buffer.
    """
    return _OP.run((x, up, out), (kind,))[0]


def _check(x: Tensor, up: Tensor | None, kind: str) -> tuple[Output]:
    check_dtype("x", x)
    check_dtype("up", up)
    check_choice("kind", kind, KINDS)
    shape = x.shape
    if up is not None and not broadcasts(up.shape, shape):
        if not broadcasts(shape, up.shape):
            raise ValueError(f"up must broadcast to x {tuple(shape)}, or x to up, got {tuple(up.shape)}")
        shape = up.shape
    if len(shape) == 0:
        raise ValueError("x must have at least one axis, got a scalar")
    return (Output(x, shape, replaces=("x", "up")),)


_OP = Op("activation", inputs=("x", "up"), outputs=("out",), options="str kind", check=_check)
