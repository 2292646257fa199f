"""The ops' formulas in float64, written apart from the back ends, and the comparison of every element."""

import math

import torch

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SENTINEL = 12345.0


def wide(tensor, default=None):
    return default if tensor is None else tensor.double()


def randn(*shape, dtype=torch.float32, mean=0.0):
    return (torch.randn(shape) + mean).to(dtype)


def rounding_error(exact, dtype, noise=2e-6):
    """The most that one rounding does to each element, with fp32 noise relative to the largest one."""
    info = torch.finfo(dtype)
    return info.eps / 2 * exact.abs().clamp(min=info.tiny) + noise * exact.abs().max().clamp(min=1)


def assert_rounded(actual, exact, dtype=None, noise=2e-6, slack=0.0):
    """Every element is the exact value rounded once. `slack` is what earlier roundings may have added to each."""
    assert actual.shape == exact.shape
    assert dtype is None or actual.dtype == dtype
    if exact.numel() == 0:
        return
    wrong = ~((actual.double() - exact).abs() <= rounding_error(exact, actual.dtype, noise) + slack)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.numel()} wrong, first at {wrong.nonzero()[0].tolist()}"


def guarded(shape, dtype, pad=3):
    """An output that is a slice of a larger buffer, and a check that nothing around it was written."""
    sentinel = SENTINEL if dtype.is_floating_point else 0x5A
    buffer = torch.full([size + 2 * pad for size in shape], sentinel, dtype=dtype)
    inner = tuple(slice(pad, pad + size) for size in shape)

    def assert_intact():
        outside = buffer.clone()
        outside[inner] = sentinel
        assert (outside == torch.tensor(sentinel, dtype=dtype)).all()

    return buffer[inner], assert_intact


def per_token(table, rows, batch, length):
    """A modulation table spelled out as [B, S, D]."""
    if table is None or rows is None:
        return table
    if not torch.is_tensor(rows):
        index = torch.empty(length, dtype=torch.long)
        for start, stop, row in rows:
            index[start:stop] = row
        rows = index
    table = (table if table.dim() == 3 else table[:, None]).expand(-1, batch, -1)
    rows = rows.long().expand(batch, length)
    return torch.stack([table[:, sample][rows[sample]] for sample in range(batch)])


def gated_residual(x, branch, gate=None, rows=None):
    gate = per_token(gate, rows, *x.shape[:2]) if rows is not None else gate
    return x.double() + wide(gate, 1) * branch.double()


def adaln(x, scale=None, shift=None, norm="layer", weight=None, bias=None, weight_offset=0.0, eps=1e-6, rows=None):
    if rows is not None:
        scale, shift = (per_token(table, rows, *x.shape[:2]) for table in (scale, shift))
    h = x.double()
    if norm == "layer":
        h = h - h.mean(-1, keepdim=True)
    if norm is not None:
        h = h / (h.square().mean(-1, keepdim=True) + eps).sqrt()
    if weight is not None:
        h = h * (weight.double() + weight_offset)
    return (h + wide(bias, 0)) * (1 + wide(scale, 0)) + wide(shift, 0)


def head_norm(x, weight, eps=1e-6, across_heads=False, weight_offset=0.0):
    rows = x.flatten(2) if across_heads else x
    return adaln(rows, norm="rms", weight=weight, weight_offset=weight_offset, eps=eps).view(x.shape)


def rope(x, cos, sin, pairing="interleaved"):
    """Complex multiplication. cos and sin broadcast to [B, S, H, r/2]."""
    pair = torch.arange(cos.shape[-1])
    first, second = (pair, pair + len(pair)) if pairing == "half" else (2 * pair, 2 * pair + 1)
    out = x.double().clone()
    turned = torch.complex(out[..., first], out[..., second]) * torch.complex(cos.double(), sin.double())
    if pairing == "interleaved_to_half":
        first, second = pair, pair + len(pair)
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def activation(x, up=None, kind="silu"):
    x = x.double()
    share = {
        "silu": x.sigmoid(),
        "gelu": torch.erfc(-x / math.sqrt(2)) / 2,
        "gelu_tanh": (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    }
    return (x.sigmoid() if kind == "sigmoid" else x * share[kind]) * wide(up, 1)
