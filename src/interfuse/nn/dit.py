"""MiniMax H3's block, for people who write their own runtime."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from interfuse.formats import FORMATS, fitting_format
from interfuse.nn import sharding
from interfuse.nn.linear import Linear
from interfuse.nn.pieces import Activations, feeding, is_direct, project, project_all
from interfuse.nn.stacking import stack
from interfuse.nn.stream import MLP, Stream, needs, norm_and_rotate, sequential_block
from interfuse.nn.ulysses import SplitSequence
from interfuse.ops.attention import PRECISIONS, attention, pays
from interfuse.ops.checks import check_choice
from interfuse.ops.rope_table import RopeTable
from interfuse.ops.rows import Rows, narrow_rows, token_count

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

MODALITIES = 3  # rows of modulation for each timestep: video, text and audio
_BY_ROWS, _BY_COLUMNS = ("attn.to_q", "attn.to_k", "attn.to_v", "ff.net.0.proj"), ("attn.to_out.0", "ff.net.2")
_NORMS_OBSTACLE = needs("norm1", "norm2", "attn.norm_q", "attn.norm_k")


class DiTBlock(nn.Module):
    """RMSNorms with modulation, attention with QK norm and split-half RoPE, and a SwiGLU MLP.

    The default sizes are H3's, and the children have the names that diffusers gives them.

    Args:
        attention: a `precision` of `interfuse.attention`, or a function of q, k and v, each `[B, S, H, d]`.
        mlp_tokens: run the MLP on this many tokens at a time, to bound its memory.
    """

    def __init__(
        self, width: int = 5376, heads: int = 56, head_dim: int = 128, mlp_width: int = 14336, time_width: int = 2688,
        *, eps: float = 1e-5, attention: str | Attention = "16bit", mlp_tokens: int | None = None,
        device: Any = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        if not callable(attention):
            check_choice("attention", attention, PRECISIONS)
        if mlp_tokens is not None and mlp_tokens < 1:
            raise ValueError(f"mlp_tokens must be positive or None, got {mlp_tokens}")
        self.heads, self.head_dim, self.attention, self.mlp_tokens = heads, head_dim, attention, mlp_tokens
        self.groups: dict[str, Any] = {}
        linear = partial(nn.Linear, bias=False, device=device, dtype=dtype)
        norm, inner = partial(nn.RMSNorm, eps=eps, device=device, dtype=dtype), heads * head_dim
        self.norm1, self.norm2 = norm(width), norm(width)
        self.attn: Any = nn.ModuleDict({name: linear(width, inner) for name in ("to_q", "to_k", "to_v")})
        self.attn.update({"norm_q": norm(head_dim), "norm_k": norm(head_dim)})
        self.attn.to_out = nn.ModuleList([linear(inner, width)])
        layers = {"0": nn.ModuleDict({"proj": linear(width, 2 * mlp_width)}), "2": linear(mlp_width, width)}
        self.ff: Any = nn.ModuleDict({"net": nn.ModuleDict(layers)})
        self.adaln_proj: Any = nn.ModuleDict({"linear": linear(time_width, MODALITIES * 6 * width, bias=True)})
        self.requires_grad_(False)

    def forward(self, x: Tensor, temb: Tensor, rows: Rows, table: RopeTable | None) -> Tensor:
        """Returns the new x.

        Args:
            x: `[B, S, D]` or `[S, D]`. Under sequence parallelism it is what `own_tokens` gives.
            temb: `[T, time_width]`, an embedding for each distinct timestep.
            rows: each token's row of modulation, `3 * timestep + modality`, as an index or as segments.
            table: `[S, r/2]`. This and `rows` always cover the whole sequence.
        """
        if obstacle := _NORMS_OBSTACLE(self):
            raise RuntimeError(f"DiTBlock reads its norms' weights, but {obstacle}")
        sequence = SplitSequence(token_count(rows), self.groups.get("ulysses"))
        if x.dim() not in (2, 3) or x.shape[-2:] != (sequence.size, len(self.norm1.weight)):
            expected = f"[B, {sequence.size}, {len(self.norm1.weight)}]"
            raise ValueError(f"x must be {expected} for rows that cover {sequence.length} tokens, got {tuple(x.shape)}")
        stream = Stream(x if x.dim() == 3 else x[None], narrow_rows(rows, sequence.start, sequence.size))
        reduce = self._sum_shares if "tp" in self.groups else None
        mlp = MLP(self.ff, (self.ff.net["0"].proj,), self.ff.net["2"], up_first=True, reduce=reduce)
        attend, store = partial(self._attend, sequence, table), feeding(x.dtype, *self._qkv)
        return sequential_block(self, stream, self._modulation(temb), attend, store, mlp, self.mlp_tokens).view(x.shape)

    @property
    def _qkv(self) -> list[nn.Module]:
        return [self.attn.to_q, self.attn.to_k, self.attn.to_v]

    def _modulation(self, temb: Tensor) -> tuple[Tensor, ...]:
        layer = self.adaln_proj.linear
        if temb.shape[1:] != (layer.in_features,):
            raise ValueError(f"temb must be [T, {layer.in_features}], got {tuple(temb.shape)}")
        table = layer(F.silu(temb).to(layer.weight.dtype))
        if group := self.groups.get("tp"):
            shares = [torch.empty_like(table) for _ in range(group.size())]
            dist.all_gather(shares, table, group=group)
            table = torch.cat(shares, 1)
        return table.view(MODALITIES * len(temb), -1).chunk(6, -1)

    def _attend(self, sequence: SplitSequence, table: RopeTable | None, inputs: list[Activations]) -> Tensor:
        ours = all(is_direct(layer, inputs[0]) for layer in self._qkv)  # so nothing else has seen q and k
        heads = [
            x.unflatten(-1, (x.shape[-1] // self.head_dim, self.head_dim)) for x in project_all(self._qkv, inputs.pop())
        ]
        own = table and table.narrow(sequence.start, sequence.size)

        def rotate(q: Tensor, k: Tensor, out: Any) -> tuple[Tensor, Tensor]:
            return norm_and_rotate(self.attn.norm_q, self.attn.norm_k, q, k, own, pairing="half", out=out)

        if sequence.group is not None:
            attended = sequence.attend(heads, rotate, self._attention)
        else:
            heads[:2] = rotate(heads[0], heads[1], heads[:2] if ours else None)
            attended = self._attention(heads[0], heads[1], heads[2], in_place=True)
            heads.clear()
        branch = project(self.attn.to_out[0], attended.flatten(2))
        return self._sum_shares(branch) if "tp" in self.groups else branch

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, in_place: bool = False) -> Tensor:
        if callable(self.attention):
            return self.attention(q, k, v)
        out = q if in_place and pays(self.attention, q, k) else None
        return attention(q, k, v, precision=self.attention, out=out)

    def _sum_shares(self, share: Tensor) -> Tensor:
        dist.all_reduce(share, group=self.groups["tp"])
        return share

    def quantize(self, format: str) -> DiTBlock:
        """Replace the six large layers, one at a time. The modulation stays as it is."""
        check_choice("format", format, tuple(FORMATS))
        for name in _BY_ROWS + _BY_COLUMNS:
            if type(self.get_submodule(name)) is not nn.Linear:
                raise ValueError(f"{name} is already quantized, or is wrapped by another library")
        for name in _BY_ROWS + _BY_COLUMNS:
            layer: Any = self.get_submodule(name)
            self.set_submodule(name, Linear.from_linear(layer, fitting_format(format, layer.in_features)))
        stack(self._qkv)
        return self

    def parallelize(self, mesh: Any) -> DiTBlock:
        """Share the work over a `DeviceMesh` with the dimensions "ulysses", "tp" or both. Load the weights first.

        Under "ulysses" each rank takes a run of the tokens. Under "tp" it keeps a share of each weight.
        """
        names = mesh.mesh_dim_names or ()
        if self.groups or not {"ulysses", "tp"} & set(names):
            raise ValueError(f'a block is parallelized once, by a mesh with "ulysses" or "tp" dimensions, got {names}')
        groups = {name: mesh.get_group(name) for name in ("ulysses", "tp") if name in names and mesh[name].size() > 1}
        ulysses, tp = (groups[name].size() if name in groups else 1 for name in ("ulysses", "tp"))
        if tp not in (possible := [degree for degree in range(1, self.heads + 1) if self._can_cut(degree)]):
            raise ValueError(f"tp cannot be {tp} for these sizes and formats; it can be {possible}")
        if (heads := self.heads // tp) % ulysses:
            possible = [degree for degree in range(1, heads + 1) if heads % degree == 0]
            raise ValueError(f"ulysses cannot be {ulysses} for {heads} heads on each rank; it can be {possible}")
        if tp > 1:
            self._cut(groups["tp"].rank(), tp)
        self.groups = groups
        return self

    def _can_cut(self, degree: int) -> bool:
        layers: list[Any] = [self.get_submodule(name) for name in _BY_COLUMNS]
        columns = all(layer.in_features % (degree * sharding.column_step(layer)) == 0 for layer in layers)
        return degree == 1 or (columns and self.heads % degree == self.adaln_proj.linear.out_features % degree == 0)

    def _cut(self, rank: int, ranks: int) -> None:
        names = (*_BY_ROWS, *_BY_COLUMNS, "adaln_proj.linear")
        for name in names:
            sharding.check_cuttable(name, self.get_submodule(name))
        for name in names:
            cut = sharding.keep_columns if name in _BY_COLUMNS else partial(sharding.keep_rows, halves="ff" in name)
            self.set_submodule(name, cut(self.get_submodule(name), rank, ranks))
        stack(self._qkv)

    def own_tokens(self, x: Tensor) -> Tensor:
        """This rank's run of `[..., S, D]`."""
        sequence = SplitSequence(x.shape[-2], self.groups.get("ulysses"))
        return x.narrow(-2, sequence.start, sequence.size)

    def all_tokens(self, x: Tensor, length: int) -> Tensor:
        """The whole sequence, of `length` tokens, from each rank's run of it."""
        sequence = SplitSequence(length, self.groups.get("ulysses"))
        if x.shape[-2] != sequence.size:
            raise ValueError(f"this rank holds {sequence.size} of {length} tokens, but x has {x.shape[-2]}")
        return sequence.gather(x)
