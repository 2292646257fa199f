"""Tiny random instances of the supported models, with the inputs of one forward pass.

Every parameter is non-trivial, the batch is 2, widths are no powers of two, token counts are odd and timesteps differ
between samples, so that a dropped weight, a wrong stride or a wrong modulation row changes the result.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn, randn
from torch.utils._pytree import tree_leaves, tree_map_only

Sample = tuple[Any, dict[str, Any]]

B, HEADS, HEAD_DIM, TEXT, TEXT_DIM, IMAGE, FRAMES = 2, 3, 32, 7, 24, 15, 3
WIDTH, AXES = HEADS * HEAD_DIM, (8, 12, 12)
SIZES = {"num_layers": 2, "num_attention_heads": HEADS, "attention_head_dim": HEAD_DIM}
LEVELS = ("timestep", "audio_timestep", "t", "sigma", "guidance")  # of noise; like positions, they stay in fp32

MODELS: dict[str, Callable[[], Sample]] = {}
OF_ADAPTER: dict[str, list[str]] = defaultdict(list)


def sample(adapter: str, **variants: dict[str, Any]) -> Callable[[Any], Any]:
    """Registers a function under the adapter's name, and again for each variant's keywords."""

    def register(make: Any) -> Any:
        for variant, options in [("", {}), *variants.items()]:
            name = f"{adapter}_{variant}".rstrip("_")
            MODELS[name] = partial(make, **options)
            OF_ADAPTER[adapter].append(name)
        return make

    return register


def build(name: str, device: Any = "cpu", dtype: torch.dtype = torch.float32, seed: int = 0) -> Sample:
    """The same weights and inputs for any device and dtype. What from_pretrained keeps in fp32 stays so."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        model, inputs = MODELS[name]()
        keep = set(getattr(model, "_keep_in_fp32_modules", None) or ())
        for key, weight in model.eval().requires_grad_(False).named_parameters():
            if weight.min() == weight.max():
                weight.add_(0.3 * torch.randn_like(weight))
            weight.data = weight.data.to(torch.float32 if keep & set(key.split(".")) else dtype)
    for key, value in inputs.items():
        own = None if key in LEVELS or key.endswith("_ids") else dtype
        inputs[key] = tree_map_only(Tensor, partial(_moved, device=device, dtype=own), value)
    return model.to(device), inputs


def _moved(tensor: Tensor, device: Any, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def predict(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    """All of a model's predictions as one fp32 vector. A second call uses the keys that the first one cached."""
    out = model(**inputs)
    parts = tree_leaves([out[key] for key in ("sample", "audio_sample", "logits") if key in out])
    if "kv_cache" in out:
        rest = slice(inputs["num_ref_tokens"], None)
        later = {"hidden_states": inputs["hidden_states"][:, rest], "img_ids": inputs["img_ids"][:, rest]}
        parts.append(model(**inputs | later | {"kv_cache_mode": "cached", "kv_cache": out.kv_cache}).sample)
    return torch.cat([part.float().flatten() for part in parts])


def distance(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


def _diffusers(name: str) -> Any:
    return getattr(import_module("diffusers"), name)


def _ids(tokens: int, axes: int = 3) -> Tensor:
    return torch.randint(0, 12, (tokens, axes)).float()


def _text_mask() -> Tensor:
    return torch.arange(TEXT)[None] < torch.tensor([[TEXT], [TEXT - 3]])


def _common(*shape: int, scale: float = 1.0, per_token: bool = False) -> dict[str, Any]:
    timestep = scale * torch.tensor([0.25, 0.5])  # times 1000, these stay exact in bf16
    if per_token:  # the first frame is clean
        timestep = timestep[:, None] * (torch.arange(FRAMES * IMAGE) >= IMAGE)
    return {"hidden_states": randn(B, *shape), "encoder_hidden_states": randn(B, TEXT, TEXT_DIM), "timestep": timestep}


@sample("flux", controlnet={"controlnet": True})
def _flux(controlnet: bool = False) -> Sample:
    model = _diffusers("FluxTransformer2DModel")(
        **SIZES, in_channels=8, num_single_layers=2, joint_attention_dim=TEXT_DIM, pooled_projection_dim=16,
        guidance_embeds=True, axes_dims_rope=AXES,
    )  # fmt: skip
    inputs = _common(IMAGE, 8) | {"pooled_projections": randn(B, 16), "guidance": torch.tensor([4.0, 2.0])}
    inputs |= {"img_ids": _ids(IMAGE), "txt_ids": _ids(TEXT)}
    if controlnet:
        inputs["controlnet_block_samples"] = list(randn(2, B, IMAGE, WIDTH))
        inputs["controlnet_single_block_samples"] = [randn(B, IMAGE, WIDTH)]
    return model, inputs


@sample("flux2", kv={"kv": True})
def _flux2(kv: bool = False) -> Sample:
    stock = import_module("diffusers.models.transformers.transformer_flux2")
    model = stock.Flux2Transformer2DModel(
        **SIZES, in_channels=8, num_single_layers=2, joint_attention_dim=TEXT_DIM, timestep_guidance_channels=32,
        axes_dims_rope=(HEAD_DIM // 4,) * 4, guidance_embeds=False,
    )  # fmt: skip
    inputs = _common(IMAGE, 8) | {"img_ids": _ids(IMAGE, 4)[None], "txt_ids": _ids(TEXT, 4)[None]}
    if kv:
        for double, single in zip(model.transformer_blocks, model.single_transformer_blocks, strict=True):
            double.attn.set_processor(stock.Flux2KVAttnProcessor())
            single.attn.set_processor(stock.Flux2KVParallelSelfAttnProcessor())
        inputs |= {"kv_cache_mode": "extract", "num_ref_tokens": 6}
    return model, inputs


@sample("qwen_image", controlnet={"controlnet": True}, zero_cond_t={"zero_cond_t": True})
def _qwen_image(zero_cond_t: bool = False, controlnet: bool = False) -> Sample:
    model = _diffusers("QwenImageTransformer2DModel")(
        **SIZES, in_channels=8, out_channels=2, joint_attention_dim=TEXT_DIM, axes_dims_rope=AXES,
        zero_cond_t=zero_cond_t,
    )  # fmt: skip
    inputs = _common(IMAGE + 6, 8) | {"img_shapes": [[(1, 3, 5), (1, 2, 3)]] * B}  # an image, and one to refer to
    inputs["controlnet_block_samples"] = [randn(B, IMAGE + 6, WIDTH)] if controlnet else None
    return model, inputs | {"encoder_hidden_states_mask": _text_mask()}


@sample("krea2")
def _krea2() -> Sample:
    model = _diffusers("Krea2Transformer2DModel")(
        **SIZES | {"num_attention_heads": 6}, in_channels=8, num_key_value_heads=2, intermediate_size=160,
        timestep_embed_dim=32, text_hidden_dim=48, num_text_layers=3, text_num_attention_heads=3,
        text_num_key_value_heads=3, text_intermediate_size=80, num_layerwise_text_blocks=1, num_refiner_text_blocks=1,
        axes_dims_rope=AXES,
    )  # fmt: skip
    inputs = {"encoder_hidden_states": randn(B, TEXT, 3, 48), "encoder_attention_mask": _text_mask()}
    return model, _common(IMAGE, 8) | inputs | {"position_ids": _ids(TEXT + IMAGE)}


@sample("wan", image={"image": True}, per_token={"per_token": True})
def _wan(image: bool = False, per_token: bool = False) -> Sample:
    model = _diffusers("WanTransformer3DModel")(
        **SIZES, in_channels=4, out_channels=4, text_dim=TEXT_DIM, freq_dim=32, ffn_dim=160, rope_max_seq_len=16,
        **{"image_dim": 16, "added_kv_proj_dim": WIDTH} if image else {},
    )  # fmt: skip
    inputs = _common(4, FRAMES, 6, 10, scale=1000, per_token=per_token)
    if image:
        inputs |= {"encoder_hidden_states": randn(B, 512, TEXT_DIM), "encoder_hidden_states_image": randn(B, 5, 16)}
    return model, inputs


# 160 is no multiple of 6, so the rotary table starts with columns that do not turn, as the real one does.
_LTX = SIZES | {"num_attention_heads": 5, "cross_attention_dim": 160, "in_channels": 8, "out_channels": 8}


def _ltx_inputs(per_token: bool) -> dict[str, Any]:
    inputs = _common(FRAMES * IMAGE, 8, scale=1000, per_token=per_token)
    return inputs | {"encoder_attention_mask": _text_mask(), "num_frames": FRAMES, "height": 3, "width": 5}


@sample("ltx", per_token={"per_token": True})
def _ltx(per_token: bool = False) -> Sample:
    model = _diffusers("LTXVideoTransformer3DModel")(**_LTX, caption_channels=TEXT_DIM)
    return model, _ltx_inputs(per_token) | {"rope_interpolation_scale": (0.32, 32, 32)}


@sample("ltx2", per_token={"per_token": True}, gated={"per_token": True, "gated": True})
def _ltx2(per_token: bool = False, gated: bool = False) -> Sample:
    options = ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn")
    model = _diffusers("LTX2VideoTransformer3DModel")(
        **_LTX, caption_channels=TEXT_DIM, audio_in_channels=4, audio_out_channels=4, audio_num_attention_heads=5,
        audio_attention_head_dim=16, audio_cross_attention_dim=80, rope_type="split" if per_token else "interleaved",
        **dict.fromkeys(options, gated),
    )  # fmt: skip
    level = torch.tensor([250.0, 500.0])
    inputs = _ltx_inputs(per_token) | {
        "audio_hidden_states": randn(B, 9, 4), "audio_encoder_hidden_states": randn(B, TEXT, TEXT_DIM),
        "audio_encoder_attention_mask": _text_mask(), "audio_timestep": level, "sigma": level, "audio_num_frames": 9,
    }  # fmt: skip
    if gated:
        inputs |= {"use_cross_timestep": True, "spatio_temporal_guidance_blocks": [1]}
        inputs["perturbation_mask"] = torch.tensor([1.0, 0.0])
    return model, inputs


@sample("z_image", omni={"omni": True})
def _z_image(omni: bool = False) -> Sample:
    model = _diffusers("ZImageTransformer2DModel")(
        in_channels=4, dim=WIDTH, n_layers=2, n_refiner_layers=1, n_heads=HEADS, n_kv_heads=HEADS,
        cap_feat_dim=TEXT_DIM, axes_dims=AXES, axes_lens=[128, 32, 32],
    )  # fmt: skip
    images = [randn(4, 1, 6, 10), randn(4, 1, 14, 10)]  # padded to different lengths, so there is a mask
    inputs = {"x": images, "t": torch.tensor([0.25, 0.5]), "cap_feats": [randn(TEXT, TEXT_DIM), randn(4, TEXT_DIM)]}
    if omni:
        inputs |= {"x": [[randn(4, 1, 4, 6), image] for image in images], "cap_feats": [inputs["cap_feats"]] * B}
        inputs |= {"siglip_feats": [None] * B, "image_noise_mask": [[0, 1]] * B}
    return model, inputs


@sample("hunyuan_video", token_replace={"condition": "token_replace"})
def _hunyuan_video(condition: str | None = None) -> Sample:
    model = _diffusers("HunyuanVideoTransformer3DModel")(
        **SIZES, in_channels=4, out_channels=4, num_single_layers=2, num_refiner_layers=1, text_embed_dim=TEXT_DIM,
        pooled_projection_dim=16, rope_axes_dim=AXES, image_condition_type=condition,
    )  # fmt: skip
    inputs = _common(4, FRAMES, 6, 10, scale=1000) | {"encoder_attention_mask": _text_mask()}
    return model, inputs | {"pooled_projections": randn(B, 16), "guidance": torch.tensor([6000.0, 3000.0])}


@sample("minimax_h3")
def _minimax_h3() -> Sample:
    # As in the real model, the heads are wider than the stream and three quarters of each turns.
    model = _diffusers("MiniMaxH3Transformer3DModel")(
        **SIZES, hidden_size=80, num_refiner_layers=1, ffn_dim=160, in_channels=2, audio_in_channels=4,
        text_dim=TEXT_DIM, freq_dim=32, time_embed_hidden_dim=48, time_embed_dim=40, rope_freq_dim=4,
    )  # fmt: skip
    tags = torch.tensor([1] * TEXT + [0] * 5 + [2] * 9 + [0] * 10)  # 0 video, 1 text, 2 audio
    video, text, audio = ((tags == tag).nonzero().flatten() for tag in range(3))
    return model, _common(IMAGE, 8) | {
        "audio_hidden_states": randn(B, 9, 4), "timestep": torch.tensor([0.25, 0.5, 1.0]),
        "timestep_indices": torch.tensor([0] * TEXT + [2] * 5 + [1] * 9 + [0] * 10), "token_tags": tags,
        "position_ids": _ids(len(tags)), "video_indices": video, "audio_indices": audio, "text_indices": text,
    }  # fmt: skip


def _language_model(family: str, **sizes: Any) -> Sample:
    transformers = import_module("transformers")
    # The default initializer_range leaves attention almost uniform, which would hide RoPE errors.
    config = getattr(transformers, f"{family}Config")(
        vocab_size=64, hidden_size=WIDTH, intermediate_size=160, num_hidden_layers=2, max_position_embeddings=128,
        initializer_range=0.15, **sizes,
    )  # fmt: skip
    return getattr(transformers, f"{family}ForCausalLM")(config), {
        "input_ids": torch.randint(0, 64, (B, TEXT)),
        "attention_mask": _text_mask().long(),
        "position_ids": torch.arange(TEXT)[None] * torch.tensor([[1], [3]]),
    }


_GROUPED = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": HEAD_DIM}
sample("llama")(partial(_language_model, "Llama", **_GROUPED))
sample("qwen3")(partial(_language_model, "Qwen3", **_GROUPED))
sample("deepseek_v3", plain_q={"q_lora_rank": None, "rope_interleave": False})(
    partial(
        _language_model, "DeepseekV3", num_attention_heads=HEADS, num_key_value_heads=HEADS, q_lora_rank=48,
        kv_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=32, v_head_dim=16, first_k_dense_replace=1,
        moe_intermediate_size=32, n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1,
    )
)  # fmt: skip
