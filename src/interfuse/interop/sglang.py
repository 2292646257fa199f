"""SGLang's fused q and kv projection, on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from interfuse.ops.checks import check_dtype, check_shape
from interfuse.ops.mla import BLOCK, mla_projection
from interfuse.ops.rope_table import RopeTable

_MARK = "_interfuse_packed"


def convert_weight_packed(weight: Tensor) -> Tensor:
    """A weight for `is_vnni=True`. The kernels read contiguous rows on every CPU, so its values keep their places."""
    packed = weight.detach().clone(memory_format=torch.contiguous_format)
    setattr(packed.untyped_storage(), _MARK, True)  # which views and parameters share
    return packed


def qkv_proj_with_rope(
    hidden_states: Tensor, q_a_proj_weight: Tensor, q_b_proj_weight: Tensor, kv_a_proj_weight: Tensor | None,
    w_kc: Tensor, q_a_layernorm_weight: Tensor, kv_a_layernorm_weight: Tensor, positions: Tensor,
    cos_sin_cache: Tensor, eps: float, use_int8_w8a8: bool, use_fp8_w8a16: bool, q_a_proj_scale: Tensor | None,
    q_b_proj_scale: Tensor | None, kv_a_proj_scale: Tensor | None, is_vnni: bool, block_size: Sequence[int] | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The q, k and v of `interfuse.nn.MLAProjection`."""
    if use_int8_w8a8 and use_fp8_w8a16:
        raise ValueError("use_int8_w8a8 and use_fp8_w8a16 cannot both be set")
    if use_fp8_w8a16 and tuple(block_size or ()) != (BLOCK, BLOCK):
        raise ValueError(f"with use_fp8_w8a16, block_size must be [{BLOCK}, {BLOCK}], got {block_size}")
    if is_vnni and not torch.compiler.is_compiling():
        _check_packed(q_a_proj=q_a_proj_weight, q_b_proj=q_b_proj_weight, kv_a_proj=kv_a_proj_weight, w_kc=w_kc)

    format = "int8" if use_int8_w8a8 else "fp8_block" if use_fp8_w8a16 else None
    given = (q_a_proj_weight, q_a_proj_scale), (kv_a_proj_weight, kv_a_proj_scale), (q_b_proj_weight, q_b_proj_scale)
    weights, scales = zip(*[_stored(weight, scale, format) for weight, scale in given], strict=True)
    weights += w_kc, q_a_layernorm_weight, kv_a_layernorm_weight
    return mla_projection(hidden_states, positions, RopeTable.from_cache(cos_sin_cache), weights, scales, format, eps)


def qkv_proj_with_rope_fused_weight(
    hidden_states: Tensor, qkv_a_proj_weight: Tensor, q_b_proj_weight: Tensor, w_kc: Tensor,
    q_a_layernorm_weight: Tensor, kv_a_layernorm_weight: Tensor, positions: Tensor, cos_sin_cache: Tensor, eps: float,
    use_int8_w8a8: bool, use_fp8_w8a16: bool, qkv_a_proj_scale: Tensor | None, q_b_proj_scale: Tensor | None,
    is_vnni: bool, block_size: Sequence[int] | None, q_lora_rank: int, kv_lora_rank: int, qk_rope_head_dim: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The same, with the rows of `kv_a_proj_weight` after those of `q_a_proj_weight`."""
    check_shape("q_a_layernorm_weight", q_a_layernorm_weight, (q_lora_rank,), "q_lora_rank")
    check_shape("kv_a_layernorm_weight", kv_a_layernorm_weight, (kv_lora_rank,), "kv_lora_rank")
    check_shape("cos_sin_cache", cos_sin_cache, (len(cos_sin_cache), qk_rope_head_dim), "qk_rope_head_dim wide")
    return qkv_proj_with_rope(
        hidden_states, qkv_a_proj_weight, q_b_proj_weight, None, w_kc, q_a_layernorm_weight, kv_a_layernorm_weight,
        positions, cos_sin_cache, eps, use_int8_w8a8, use_fp8_w8a16, qkv_a_proj_scale, q_b_proj_scale, None, is_vnni,
        block_size,
    )  # fmt: skip


def _stored(weight: Tensor | None, scale: Tensor | None, format: str | None) -> tuple[Tensor | None, Tensor | None]:
    if weight is None or format is None:
        return weight, None
    if format == "int8":
        return weight, None if scale is None else scale.reshape(-1, 1)
    check_dtype("with use_fp8_w8a16, a weight", weight, (torch.float8_e4m3fn,))
    return weight.view(torch.uint8), scale


def _check_packed(**weights: Tensor | None) -> None:
    """SGLang's own packing, for AMX, keeps a weight's shape and dtype, so nothing else would notice it."""
    for name, weight in weights.items():
        if weight is not None and not hasattr(weight.untyped_storage(), _MARK):
            raise ValueError(
                f"is_vnni is set, but {name} did not come from interfuse's convert_weight_packed in this process; "
                "weights that were packed for another CPU or library cannot be read, so pack the plain ones again"
            )
