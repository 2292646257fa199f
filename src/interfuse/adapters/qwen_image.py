"""Qwen-Image and its edit models. With `zero_cond_t`, the reference images' tokens use a second row of modulation."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers import transformer_qwenimage as stock
from torch import Tensor

from interfuse.adapters import diffusers_pieces as shared
from interfuse.adapters import joint
from interfuse.adapters.patching import Fusion
from interfuse.nn.stream import Stream, needs
from interfuse.ops.rope_table import RopeTable


def block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, encoder_hidden_states_mask: Tensor | None,
    temb: Tensor, image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None, modulate_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    image_rows = self.img_mod(temb)
    image_rows = image_rows[:, None] if modulate_index is None else image_rows.unflatten(0, (2, -1))
    text_rows = self.txt_mod(temb.chunk(2)[0] if self.zero_cond_t else temb)[:, None]
    image, text = joint.double_block(
        self.attn,
        joint.Side(Stream(hidden_states, modulate_index), image_rows.chunk(6, -1), self.img_norm1, self.img_norm2,
                   shared.feed_forward(self.img_mlp), clips=True),
        joint.Side(Stream(encoder_hidden_states), text_rows.chunk(6, -1), self.txt_norm1, self.txt_norm2,
                   shared.feed_forward(self.txt_mlp), clips=True),
        fusable=False, encoder_hidden_states_mask=encoder_hidden_states_mask, image_rotary_emb=image_rotary_emb,
        **joint_attention_kwargs or {},
    )  # fmt: skip
    return text, image


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    *, encoder_hidden_states_mask: Tensor | None = None, image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    **cross_attention_kwargs: Any,
) -> Any:  # fmt: skip
    if cross_attention_kwargs or encoder_hidden_states is None or attention_mask is not None:
        return NotImplemented
    if encoder_hidden_states_mask is not None:
        attention_mask = F.pad(encoder_hidden_states_mask, (0, hidden_states.shape[1]), value=1)[:, None, None]
    tables = (
        [None, None] if image_rotary_emb is None else [RopeTable.from_complex(t[:, None]) for t in image_rotary_emb]
    )
    attend = partial(shared.attend, self, mask=attention_mask)
    return joint.double_attention(self, hidden_states, encoder_hidden_states, tables, attend, fusable=False)


FUSIONS = shared.FUSIONS | {
    stock.QwenImageTransformerBlock: Fusion(
        block, shared.BLOCK, needs("img_norm1", "img_norm2", "txt_norm1", "txt_norm2"), sensitive=("img_mod", "txt_mod")
    ),
    Attention: shared.attention_fusion(attention, stock.QwenDoubleStreamAttnProcessor2_0, in_block=True),
}
