"""A block's residual stream, and the norms and feed-forward layers along it.

An adapter says what its block does, step by step. The stream holds each residual back, so that it shares a kernel with
the norm that follows.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from interfuse.nn.bare import Obstacle, is_bare
from interfuse.nn.pieces import Activations, feeding, is_direct, project, project_all, project_for
from interfuse.nn.stacking import together
from interfuse.ops.activation import activation
from interfuse.ops.adaln import adaln, gated_residual, residual_adaln
from interfuse.ops.linear import epilogue
from interfuse.ops.linear_rope import linear_rope
from interfuse.ops.quantized import Quantized
from interfuse.ops.rope import rms_rope
from interfuse.ops.rope_table import RopeTable
from interfuse.ops.rows import Rows, narrow_rows


def layer_norm(norm: Any) -> dict[str, Any]:
    return {"norm": "layer", "weight": norm.weight, "bias": norm.bias, "eps": norm.eps}


def rms_norm(norm: Any) -> dict[str, Any]:
    return {"norm": "rms", "weight": norm.weight, "eps": norm.eps}


# For each class, the keywords with which `adaln` does its work. Adapters add their own.
NORMS: dict[type, Callable[[Any], dict[str, Any]]] = {
    nn.LayerNorm: layer_norm,
    nn.RMSNorm: rms_norm,
    nn.Identity: lambda norm: {"norm": None},
}


def norm_options(norm: nn.Module) -> dict[str, Any]:
    return NORMS[type(norm)](norm)


def norm_and_rotate(
    norm_q: Any, norm_k: Any, q: Tensor, k: Tensor | None, table: RopeTable | None, **options: Any
) -> tuple[Tensor, Tensor]:
    """`options` are those of `rms_rope`."""
    norm, k_weight = norm_options(norm_q), None if k is None else norm_k.weight
    offset = norm.get("weight_offset", 0.0)
    return rms_rope(q, k, table, norm["weight"], k_weight, eps=norm["eps"], weight_offset=offset, **options)


def rotates_inside(layers: Sequence[Any], x: Activations, norm_q: Any, norm_k: Any) -> bool:
    """Whether these layers are one quantized matmul, which `project_and_rotate` can run."""
    has_weights = norm_q.weight is not None and norm_k.weight is not None
    return len(layers) == 1 and isinstance(x, Quantized) and has_weights and is_direct(layers[0], x)


def project_and_rotate(
    layer: Any, x: Any, norm_q: Any, norm_k: Any, table: RopeTable | None, widths: Sequence[int] = (), **out: Any
) -> Tensor:
    """`layer(x)`, with `norm_and_rotate` of q and k. These lead its outputs, as thirds unless `widths` are given."""
    norm, bias = norm_options(norm_q), None if layer.bias is None else layer.bias.to(x.dtype)
    q_heads, k_heads = (width // len(norm["weight"]) for width in widths[:2] or [layer.out_features // 3] * 2)
    return linear_rope(
        x, layer.weight, bias, table, norm["weight"], norm_k.weight, (q_heads, k_heads),
        eps=norm["eps"], weight_offset=norm.get("weight_offset", 0.0), **out,
    )  # fmt: skip


def is_bare_norm(norm: Any) -> bool:
    return type(norm) in NORMS and is_bare(norm, type(norm)) and getattr(norm, "eps", 0) is not None


def needs(*norms: str, **children: type) -> Obstacle:
    """For a forward that does the work of the norms at these paths, and of these children of these classes."""
    paths = [path.split(".") for path in norms]

    def obstacle(module: nn.Module) -> str | None:
        for name, cls in children.items():
            if not is_bare(getattr(module, name), cls):
                return f"{name} is hooked or replaced"
        for path in paths:
            norm = module
            for name in path:
                norm = getattr(norm, name)
            if not is_bare_norm(norm):
                return f"{'.'.join(path)} is hooked or replaced"
        return None

    return obstacle


class MLP(NamedTuple):
    """A feed-forward module and, if nothing would notice their being called directly, its layers."""

    module: nn.Module
    up: tuple[nn.Module, ...] = ()  # one layer, or SwiGLU's gate and its up projection
    down: Any = None
    activation: str = "swiglu"
    up_first: bool = False
    reduce: Callable[[Tensor], Tensor] | None = None  # from one rank's share of the result to the whole

    def feeding(self, x: Tensor) -> dict[str, Any]:
        return feeding(x.dtype, *self.up) if self.up else {}

    def run(self, h: Activations, **residual: Any) -> Tensor:
        """`residual` holds the keywords of `linear` that add its result to a stream."""
        if not self.up:
            return epilogue(self.module(h), **residual)
        if len(up := together(self.up)) == 2:
            h = activation(*project_all(up, h), **feeding(h.dtype, self.down))
        else:
            h = project_for(self.down, up[0], h, activation=self.activation, up_first=self.up_first)
        if self.reduce is not None:
            return epilogue(self.reduce(project(self.down, h)), **residual)
        return project(self.down, h, **residual)


class Stream:
    """`rows` picks each token's modulation, as in `adaln`. x itself is never written."""

    def __init__(self, x: Tensor, rows: Rows = None) -> None:
        self.x = x
        self.rows: Any = rows
        self.branch: Tensor | None = None
        self.gate: Tensor | None = None
        self.sandwich: dict[str, Any] = {}

    def add(self, branch: Tensor, gate: Tensor | None = None, norm: nn.Module | None = None) -> None:
        """x += gate * norm(branch). A sandwich norm has to share its eps with the norm that comes next."""
        self.settled()
        self.branch, self.gate, self.sandwich = branch, gate, {}
        if norm is not None:
            options = norm_options(norm)
            self.sandwich = {"branch_norm": options["norm"], "branch_weight": options["weight"], "eps": options["eps"]}

    def settled(self) -> Tensor:
        if self.branch is not None:
            rows = self._rows_for(self.gate)
            self.x = gated_residual(self.x, self.branch, self.gate, rows=rows, **self.sandwich)
            self.branch = None
        return self.x

    def normed(self, norm: nn.Module, scale: Tensor | None = None, shift: Tensor | None = None, **store: Any) -> Any:
        """norm(x) * (1 + scale) + shift. `store` is what `feeding` gives."""
        options = norm_options(norm) | store
        if self.branch is None:
            return adaln(self.x, scale, shift, rows=self._rows_for(scale), **options)
        branch, self.branch, rows = self.branch, None, self._rows_for(self.gate if scale is None else scale)
        self.x, h = residual_adaln(self.x, branch, self.gate, scale, shift, rows=rows, **self.sandwich | options)
        return h

    def through(
        self, mlp: MLP, norm: nn.Module, scale: Tensor | None = None, shift: Tensor | None = None,
        gate: Tensor | None = None, saturate: bool = False, out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """How a block ends: x + gate * mlp(normed x), with the residual offered to the last matmul."""
        h = self.normed(norm, scale, shift, **mlp.feeding(self.x))
        return mlp.run(h, residual=self.x, gate=gate, rows=self._rows_for(gate), saturate=saturate, out=out)

    def narrow(self, start: int, length: int) -> "Stream":
        """A run of the tokens, for a stream whose modulation is not given token by token."""
        part = Stream(self.x.narrow(1, start, length), narrow_rows(self.rows, start, length))
        part.gate, part.sandwich = self.gate, self.sandwich
        part.branch = None if self.branch is None else self.branch.narrow(1, start, length)
        return part

    def _rows_for(self, table: Tensor | None) -> Rows:
        return None if table is None else self.rows


def sequential_block(
    block: Any, stream: Stream, modulation: Sequence[Tensor], attend: Callable[[list[Activations]], Tensor],
    store: dict[str, Any], mlp: MLP, mlp_tokens: int | None = None,
) -> Tensor:  # fmt: skip
    """Attention and then an MLP, after the block's `norm1` and `norm2`. Each has a shift, a scale and a gate.

    `attend` pops its input from a list, so that it is freed once it is projected.
    """
    shift, scale, gate, ff_shift, ff_scale, ff_gate = modulation
    stream.add(attend([stream.normed(block.norm1, scale, shift, **store)]), gate)
    length = stream.x.shape[1]
    if mlp_tokens is None or mlp_tokens >= length:
        return stream.through(mlp, block.norm2, ff_scale, ff_shift, ff_gate)
    out = stream.x.new_empty(stream.x.shape)
    for start in range(0, length, mlp_tokens):
        size = min(mlp_tokens, length - start)
        part = stream.narrow(start, size)
        part.through(mlp, block.norm2, ff_scale, ff_shift, ff_gate, out=out.narrow(1, start, size))
    return out
