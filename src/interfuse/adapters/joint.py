"""Blocks in which an image stream and a text stream attend together. The two are joined and parted with no copy."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters.patching import runs_fused
from interfuse.formats import FORMATS
from interfuse.nn.pieces import (
    Activations,
    feeding,
    feeding_from_heads,
    joint_sequence,
    project,
    project_beside,
    project_streams,
    split_streams,
)
from interfuse.nn.stacking import together
from interfuse.nn.stream import MLP, Stream, norm_and_rotate, norm_options, project_and_rotate, rotates_inside
from interfuse.ops.activation import quantize
from interfuse.ops.adaln import adaln, gated_residual
from interfuse.ops.rope_table import RopeTable
from interfuse.ops.rows import Rows


class Side(NamedTuple):
    """What a double block holds for one of its streams."""

    stream: Stream
    modulation: Sequence[Tensor]  # shift, scale and gate, for the attention and then for the MLP
    first_norm: nn.Module
    second_norm: nn.Module
    mlp: MLP
    clips: bool = False  # in fp16

    def attention_input(self, layers: Sequence[nn.Module]) -> Activations:
        """`layers` are the projections, if nothing else will see it."""
        shift, scale = self.modulation[:2]
        store = feeding(self.stream.x.dtype, *layers) if layers else {}
        return self.stream.normed(self.first_norm, scale, shift, **store)

    def finish(self) -> Tensor:
        shift, scale, gate = self.modulation[3:]
        saturate = self.clips and self.stream.x.dtype == torch.float16
        return self.stream.through(self.mlp, self.second_norm, scale, shift, gate, saturate)


def double_block(attn: nn.Module, image: Side, text: Side, fusable: bool = True, **arguments: Any) -> list[Tensor]:
    """The new image and text streams, and any further results of the attention, which is given `arguments`."""
    direct = runs_fused(attn)
    image_branch, text_branch, *others = attn(
        hidden_states=image.attention_input(shared.qkv_layers(attn, False, fusable) if direct else ()),
        encoder_hidden_states=text.attention_input(shared.qkv_layers(attn, True, fusable) if direct else ()),
        **arguments,
    )
    image.stream.add(image_branch, image.modulation[2])
    text.stream.add(text_branch, text.modulation[2])
    del image_branch, text_branch  # so that they are freed before the MLP runs
    return [image.finish(), text.finish(), *others]


def double_attention(
    attn: Any, image: Activations, text: Activations, tables: Sequence[RopeTable | None],
    attend: Callable[..., Activations], text_first: bool = True, fusable: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`tables` and the results are the image's and then the text's."""
    order: slice = slice(None, None, -1 if text_first else 1)
    streams, layers = [image, text][order], [shared.qkv_layers(attn, is_text, fusable) for is_text in (False, True)]
    stacks: list[Any] = [together(own) for own in layers]
    if all(len(stack) == 1 for stack in stacks):
        layers = stacks
    norms = (attn.norm_q, attn.norm_k), (attn.norm_added_q, attn.norm_added_k)
    q, k, v = _joint_heads(attn, streams, layers[order], norms[order], tables[order])
    attended = attend(q, k, v, **feeding_from_heads(q, attn.to_out[0], attn.to_add_out))
    image_part, text_part = split_streams(attended, streams)[order]
    return shared.project_out(attn, image_part), project(attn.to_add_out, text_part)


def _joint_heads(attn: Any, streams: Sequence[Activations], layers: Any, norms: Any, tables: Any) -> list[Tensor]:
    """q, k and v of the streams in one sequence. The other arguments hold each stream's own."""
    if all(rotates_inside(own, x, *pair) for own, x, pair in zip(layers, streams, norms, strict=True)):
        product, parts = joint_sequence(streams, layers[0][0].out_features)
        for (layer,), x, pair, table, part in zip(layers, streams, norms, tables, parts, strict=True):
            project_and_rotate(layer, x, pair[0], pair[1], table, out=part)
        return shared.split_heads(attn, [product])
    q, k, v = shared.split_heads(attn, [project_streams(both, streams) for both in zip(*layers, strict=True)])
    for pair, table, *part in zip(norms, tables, split_streams(q, streams), split_streams(k, streams), strict=True):
        norm_and_rotate(pair[0], pair[1], part[0], part[1], table, out=part)
    return [q, k, v]


def text_first_tables(rotary: Any, text: Activations) -> list[RopeTable | None]:
    """The image's and the text's rows of a table for the joint sequence."""
    spans = slice(text.shape[1], None), slice(text.shape[1])
    return [shared.repeated_table(rotary and (rotary[0][span], rotary[1][span]), text.device) for span in spans]


def leading_rows(x: Tensor, lead: int | None) -> Rows:
    """The first `lead` tokens use row 0, and the others row 1."""
    return None if lead is None else [(0, lead, 0), (lead, x.shape[1], 1)]


def _rejoined(streams: Sequence[Tensor]) -> Sequence[Tensor]:
    """The one sequence that two streams are views of, as they are after a single block, or else the two."""
    first, second = streams
    if torch.compiler.is_compiling() or first.stride() != second.stride() or first.dtype != second.dtype:
        return streams
    follows = second.storage_offset() == first.storage_offset() + first.shape[1] * first.stride(1)
    if not follows or first.untyped_storage() is not second.untyped_storage():
        return streams
    return (first.as_strided((first.shape[0], first.shape[1] + second.shape[1], first.shape[2]), first.stride()),)


def single_block(
    block: Any, streams: Sequence[Tensor], modulation: Sequence[Tensor], attend: Callable[..., Any],
    store: dict[str, Any], lead: int | None = None, saturate: bool = False,
) -> list[Tensor]:  # fmt: skip
    """Attention and a GELU MLP side by side, on the streams joined in the order given.

    `attend` takes its input and the keywords of a store. `lead` is as in `leading_rows`.
    """
    (shift, scale, gate), parts = modulation, _rejoined(streams)
    rows = [leading_rows(x, lead and lead * (number == 0)) for number, x in enumerate(parts)]
    h = _adaln_joined(parts, rows, scale, shift, store, **norm_options(block.norm.norm))
    residual: dict[str, Any] = {"residual": parts[0], "gate": gate, "rows": rows[0], "saturate": saturate}
    residual = residual if len(parts) == 1 else {}
    attend, up = partial(attend, h), partial(project, block.proj_mlp, h)
    branch = project_beside(block.proj_out, h, h.shape[-1], attend, up, "gelu_tanh", **residual)
    if residual:
        return split_streams(branch, streams)
    joint, outs = joint_sequence(parts, branch.shape[-1])
    for x, part, own_rows, out in zip(parts, split_streams(branch, parts), rows, outs, strict=True):
        gated_residual(x, part, gate, rows=own_rows, saturate=saturate, out=out)
    return split_streams(joint, streams)


def _adaln_joined(
    streams: Sequence[Tensor], rows: Sequence[Rows], scale: Tensor, shift: Tensor, store: dict[str, Any], **norm: Any
) -> Activations:
    """`adaln(cat(streams, 1), scale, shift, **store)`."""
    if len(streams) == 1:
        return adaln(streams[0], scale, shift, rows=rows[0], **norm, **store)
    format = store.get("quantize")
    by_stream = None if format is None or FORMATS[format].swizzled else format  # tiled scales span the streams
    joint, parts = joint_sequence(streams, streams[0].shape[-1], by_stream)
    for x, own_rows, part in zip(streams, rows, parts, strict=True):
        adaln(x, scale, shift, rows=own_rows, **norm, quantize=by_stream, out=part)
    return joint if format is None or by_stream else quantize(joint, format, tensor_scale=store["tensor_scale"])
