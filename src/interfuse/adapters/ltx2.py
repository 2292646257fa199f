"""LTX-2: a video stream and an audio stream, each attending to itself, to the text, and then to the other."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_ltx2 as stock
from torch import Tensor

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters import ltx, timesteps
from interfuse.adapters.patching import Fusion, runs_fused
from interfuse.nn.pieces import feeding
from interfuse.nn.stream import Stream, needs
from interfuse.ops.activation import activation
from interfuse.ops.adaln import adaln
from interfuse.ops.rope_table import RopeTable


def _feeding(x: Tensor, attn: Any, *layers: str) -> dict[str, Any]:
    """The gate's layer is never quantized, so where there is one it keeps the queries' input plain."""
    if not runs_fused(attn) or ("to_q" in layers and attn.to_gate_logits is not None):
        return {}
    return feeding(x.dtype, *(getattr(attn, name) for name in layers))


def _attend_to_self_and_text(
    block: Any, prefix: str, stream: Stream, temb: Tensor, text: Tensor, text_temb: Tensor | None,
    text_mask: Tensor | None, **arguments: Any,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """For the modality whose children's names start with `prefix`. Returns its MLP's scale, shift and gate."""
    table, norm1, attn1, norm2, attn2 = (
        getattr(block, prefix + name) for name in ("scale_shift_table", "norm1", "attn1", "norm2", "attn2")
    )
    shift, scale, gate, ff_shift, ff_scale, ff_gate, *for_text = timesteps.modulation(table, temb, stream.rows)
    h = stream.normed(norm1, scale, shift, **_feeding(stream.x, attn1, "to_q", "to_k", "to_v"))
    stream.add(attn1(hidden_states=h, encoder_hidden_states=None, **arguments), gate)
    if block.cross_attn_adaln:
        table = getattr(block, prefix + "prompt_scale_shift_table")
        text_shift, text_scale = table.to(text.device) if text_temb is None else timesteps.modulation(table, text_temb)
        text = adaln(text, text_scale, text_shift, norm=None)
    query_shift, query_scale, query_gate = for_text or (None, None, None)
    h = stream.normed(norm2, query_scale, query_shift, **_feeding(stream.x, attn2, "to_q"))
    stream.add(attn2(h, encoder_hidden_states=text, query_rotary_emb=None, attention_mask=text_mask), query_gate)
    return ff_scale, ff_shift, ff_gate


def _cross_modulation(table: Tensor, temb: Tensor, gate_temb: Tensor, rows: Any, count: int) -> tuple[Tensor, ...]:
    """Scale and shift for audio to video, the same for video to audio, and the gate."""
    parts = timesteps.modulation(table[:4], temb, rows) + timesteps.modulation(table[4:], gate_temb, rows)
    return parts if rows is None else tuple(part.expand(count, -1, -1) for part in parts)  # these may be per sample


def block(
    self: Any, hidden_states: Tensor, audio_hidden_states: Tensor, encoder_hidden_states: Tensor,
    audio_encoder_hidden_states: Tensor, temb: Tensor, temb_audio: Tensor, temb_ca_scale_shift: Tensor,
    temb_ca_audio_scale_shift: Tensor, temb_ca_gate: Tensor, temb_ca_audio_gate: Tensor,
    temb_prompt: Tensor | None = None, temb_prompt_audio: Tensor | None = None, video_rotary_emb: Any = None,
    audio_rotary_emb: Any = None, ca_video_rotary_emb: Any = None, ca_audio_rotary_emb: Any = None,
    encoder_attention_mask: Any = None, audio_encoder_attention_mask: Any = None, self_attention_mask: Any = None,
    audio_self_attention_mask: Any = None, a2v_cross_attention_mask: Any = None, v2a_cross_attention_mask: Any = None,
    use_a2v_cross_attention: bool = True, use_v2a_cross_attention: bool = True, perturbation_mask: Any = None,
    all_perturbed: Any = None, *, rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    video, audio = Stream(hidden_states, rows), Stream(audio_hidden_states)
    perturbed = {"perturbation_mask": perturbation_mask, "all_perturbed": all_perturbed} if self.perturbed_attn else {}
    video_mlp = _attend_to_self_and_text(
        self, "", video, temb, encoder_hidden_states, temb_prompt, encoder_attention_mask,
        query_rotary_emb=video_rotary_emb, attention_mask=self_attention_mask, **perturbed,
    )  # fmt: skip
    audio_mlp = _attend_to_self_and_text(
        self, "audio_", audio, temb_audio, audio_encoder_hidden_states, temb_prompt_audio, audio_encoder_attention_mask,
        query_rotary_emb=audio_rotary_emb, attention_mask=audio_self_attention_mask, **perturbed,
    )  # fmt: skip

    by_video = _cross_modulation(
        self.video_a2v_cross_attn_scale_shift_table, temb_ca_scale_shift, temb_ca_gate, rows, temb.shape[1]
    )
    by_audio = _cross_modulation(
        self.audio_a2v_cross_attn_scale_shift_table, temb_ca_audio_scale_shift, temb_ca_audio_gate, None, 1
    )
    video_norm, audio_norm, updates = self.audio_to_video_norm, self.video_to_audio_norm, []
    if use_a2v_cross_attention:
        attn = self.audio_to_video_attn
        branch = attn(
            video.normed(video_norm, *by_video[:2], **_feeding(video.x, attn, "to_q")),
            encoder_hidden_states=audio.normed(audio_norm, *by_audio[:2]), query_rotary_emb=ca_video_rotary_emb,
            key_rotary_emb=ca_audio_rotary_emb, attention_mask=a2v_cross_attention_mask,
        )  # fmt: skip
        updates.append((video, branch, by_video[4]))
    if use_v2a_cross_attention:
        attn = self.video_to_audio_attn
        branch = attn(
            audio.normed(audio_norm, *by_audio[2:4]),
            encoder_hidden_states=video.normed(video_norm, *by_video[2:4], **_feeding(video.x, attn, "to_k", "to_v")),
            query_rotary_emb=ca_audio_rotary_emb, key_rotary_emb=ca_video_rotary_emb,
            attention_mask=v2a_cross_attention_mask,
        )  # fmt: skip
        updates.append((audio, branch, by_audio[4]))
    for stream, branch, gate in updates:  # only now, as each direction reads the other stream as it was
        stream.add(branch, gate)
    return (
        video.through(shared.feed_forward(self.ff), self.norm3, *video_mlp),
        audio.through(shared.feed_forward(self.audio_ff), self.audio_norm3, *audio_mlp),
    )


def _table(attn: Any, rotary: Any) -> RopeTable | None:
    if rotary is None or attn.rope_type == "interleaved":
        return ltx.interleaved_table(attn, rotary)
    return RopeTable(rotary[0].transpose(1, 2), rotary[1].transpose(1, 2))


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    query_rotary_emb: Any = None, key_rotary_emb: Any = None, **kwargs: Any,
) -> Tensor:  # fmt: skip
    keep = None
    if type(self.processor) is stock.LTX2PerturbedAttnProcessor:
        keep, skips = kwargs.pop("perturbation_mask", None), kwargs.pop("all_perturbed", None)
        if (keep is not None and not keep.any()) if skips is None else skips:
            return NotImplemented  # nothing is left to fuse
    if kwargs or self.rope_type not in ("interleaved", "split"):
        return NotImplemented
    table, pairing = _table(self, query_rotary_emb), "half" if self.rope_type == "split" else "interleaved"
    k_table = table if table is None or key_rotary_emb is None else _table(self, key_rotary_emb)
    q, k, v = ltx.heads(self, hidden_states, encoder_hidden_states, table, k_table, pairing)
    out = ltx.attend(self, q, k, v, attention_mask)
    if keep is not None:
        out = torch.lerp(v.flatten(2), out, keep)
    if self.to_gate_logits is not None:
        gates = 2 * self.to_gate_logits(hidden_states).float().sigmoid()
        out = activation(out.view(q.shape), gates[..., None], kind=None).flatten(2)
    return shared.project_out(self, out)


_NORMS = ("norm1", "norm2", "norm3", "audio_norm1", "audio_norm2", "audio_norm3")
FUSIONS = shared.FUSIONS | {
    stock.LTX2VideoTransformerBlock: Fusion(
        block, shared.BLOCK, needs(*_NORMS, "audio_to_video_norm", "video_to_audio_norm"), sensitive=("to_gate_logits",)
    ),
    stock.LTX2Attention: shared.attention_fusion(
        attention, stock.LTX2AudioVideoAttnProcessor, stock.LTX2PerturbedAttnProcessor
    ),
    stock.LTX2VideoTransformer3DModel: timesteps.by_rows("transformer_blocks", "time_embed", dense_result=1),
}
