"""The libraries' own model classes, with random weights and the inputs of one step.

At `shrink` 1 they have their real width. Larger values give models that a CPU can run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Step(NamedTuple):
    name: str
    model: Any
    inputs: dict[str, Any]

    def run(self) -> Tensor:
        out = self.model(**self.inputs, return_dict=False)[0]
        return out[0] if isinstance(out, list) else out


def _finish(model: nn.Module) -> nn.Module:
    """Give norms weights other than one, and keep in fp32 what from_pretrained would."""
    keep = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        if weight.dim() == 1 and name.endswith("weight"):
            weight.add_(0.1 * torch.randn_like(weight))
        if keep & set(name.split(".")):
            weight.data = weight.data.float()
    return model


def _grid(tokens: int, axes: int) -> Tensor:
    """Positions in rows of 64."""
    token = torch.arange(tokens)
    return torch.stack((0 * token, token // 64, token % 64, 0 * token)[:axes], 1).float()


def _timesteps(frames: int, tokens: int) -> Tensor:
    """For each token of a video whose first frame is given."""
    return 500.0 * (torch.arange(frames * tokens) >= tokens)[None].float()


def _prompt_mask(length: int) -> Tensor:
    return torch.arange(length)[None] < length // 2


def flux(shrink: int, image: int = 4096) -> Step:
    from diffusers import FluxTransformer2DModel

    double, single, image, text = max(2, 19 // shrink), max(2, 38 // shrink), image // shrink, 512 // shrink
    model = FluxTransformer2DModel(
        num_layers=double, num_single_layers=single, num_attention_heads=max(3, 24 // shrink), guidance_embeds=True
    )
    inputs = {
        "hidden_states": torch.randn(1, image, 64),
        "encoder_hidden_states": torch.randn(1, text, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([4.0]),
        "img_ids": _grid(image, 3),
        "txt_ids": torch.zeros(text, 3).float(),
    }
    return Step(f"Flux.1, {double} + {single} blocks, {image} + {text} tokens", _finish(model), inputs)


def flux2(shrink: int) -> Step:
    from diffusers import Flux2Transformer2DModel

    double, single, image, text = max(2, 8 // shrink), max(2, 24 // shrink), 4096 // shrink, 512 // shrink
    model = Flux2Transformer2DModel(
        num_layers=double, num_single_layers=single, num_attention_heads=max(3, 32 // shrink),
        joint_attention_dim=12288, guidance_embeds=False,
    )  # fmt: skip
    inputs = {
        "hidden_states": torch.randn(1, image, 128), "encoder_hidden_states": torch.randn(1, text, 12288),
        "timestep": torch.tensor([0.5]), "img_ids": _grid(image, 4), "txt_ids": torch.zeros(text, 4).float(),
    }  # fmt: skip
    return Step(f"Flux.2 Klein 9B, {double} + {single} blocks, {image} + {text} tokens", _finish(model), inputs)


def qwen_image(shrink: int) -> Step:
    from diffusers import QwenImageTransformer2DModel

    blocks, rows, text = max(2, 12 // shrink), 64 // shrink, 256 // shrink
    model = QwenImageTransformer2DModel(num_layers=blocks, num_attention_heads=max(3, 24 // shrink), zero_cond_t=True)
    inputs = {
        "hidden_states": torch.randn(1, 128 * rows, 64), "encoder_hidden_states": torch.randn(1, text, 3584),
        "timestep": torch.tensor([0.5]), "img_shapes": [[(1, rows, 64)] * 2],
    }  # fmt: skip
    return Step(f"Qwen-Image edit, {blocks} blocks, {128 * rows} + {text} tokens", _finish(model), inputs)


def krea2(shrink: int) -> Step:
    from diffusers import Krea2Transformer2DModel

    blocks, groups, image, text = max(2, 8 // shrink), max(1, 12 // shrink), 4096 // shrink, 512 // shrink
    model = Krea2Transformer2DModel(
        num_layers=blocks, num_attention_heads=4 * groups, num_key_value_heads=groups,
        intermediate_size=16384 // shrink, text_hidden_dim=2560 // shrink, text_intermediate_size=6912 // shrink,
    )  # fmt: skip
    inputs = {
        "hidden_states": torch.randn(1, image, 64), "encoder_hidden_states": torch.randn(1, text, 12, 2560 // shrink),
        "timestep": torch.tensor([0.5]), "position_ids": _grid(text + image, 3),
        "encoder_attention_mask": _prompt_mask(text),
    }  # fmt: skip
    return Step(f"Krea2, {blocks} blocks, {image} + {text} tokens", _finish(model), inputs)


def _wan(name: str, heads: int, mlp: int, blocks: int, latents: tuple[int, ...], per_token: bool, shrink: int) -> Step:
    from diffusers import WanTransformer3DModel

    (channels, frames, height, width), blocks = latents, max(2, blocks // shrink)
    frames, tokens = max(1, frames // shrink), height * width // 4
    model = WanTransformer3DModel(
        num_layers=blocks, num_attention_heads=max(3, heads // shrink), ffn_dim=mlp // shrink, in_channels=channels,
        out_channels=channels,
    )  # fmt: skip
    inputs = {
        "hidden_states": torch.randn(1, channels, frames, height, width),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "timestep": _timesteps(frames, tokens) if per_token else torch.tensor([500.0]),
    }
    return Step(f"{name}, {blocks} blocks, {frames * tokens} tokens", _finish(model), inputs)


def ltx(shrink: int) -> Step:
    from diffusers import LTXVideoTransformer3DModel

    blocks, heads, frames = max(2, 28 // shrink), max(3, 32 // shrink), max(1, 21 // shrink)
    model = LTXVideoTransformer3DModel(num_layers=blocks, num_attention_heads=heads, cross_attention_dim=64 * heads)
    inputs = {
        "hidden_states": torch.randn(1, frames * 352, 128), "encoder_hidden_states": torch.randn(1, 128, 4096),
        "timestep": torch.tensor([500.0]), "encoder_attention_mask": _prompt_mask(128),
        "num_frames": frames, "height": 16, "width": 22, "rope_interpolation_scale": (0.32, 32, 32),
    }  # fmt: skip
    return Step(f"LTX-Video 2B, {blocks} blocks, {frames * 352} tokens", _finish(model), inputs)


def ltx2(shrink: int) -> Step:
    from diffusers import LTX2VideoTransformer3DModel

    blocks, heads, frames = max(2, 8 // shrink), max(4, 32 // shrink), max(1, 16 // shrink)
    model = LTX2VideoTransformer3DModel(
        num_layers=blocks, num_attention_heads=heads, cross_attention_dim=128 * heads, audio_num_attention_heads=heads,
        audio_cross_attention_dim=64 * heads, rope_type="split",
    )  # fmt: skip
    (text, audio_text), mask = torch.randn(2, 1, 1024 // shrink, 3840), _prompt_mask(1024 // shrink)
    inputs = {
        "hidden_states": torch.randn(1, frames * 384, 128), "audio_hidden_states": torch.randn(1, 126, 128),
        "encoder_hidden_states": text, "audio_encoder_hidden_states": audio_text, "timestep": torch.tensor([500.0]),
        "encoder_attention_mask": mask, "audio_encoder_attention_mask": mask,
        "num_frames": frames, "height": 16, "width": 24, "audio_num_frames": 126,
    }  # fmt: skip
    return Step(f"LTX-2, {blocks} blocks, {frames * 384} + 126 tokens", _finish(model), inputs)


def z_image(shrink: int) -> Step:
    from diffusers import ZImageTransformer2DModel

    blocks, heads, rows = max(2, 14 // shrink), max(3, 30 // shrink), 128 // shrink
    model = ZImageTransformer2DModel(n_layers=blocks, dim=128 * heads, n_heads=heads, n_kv_heads=heads)
    inputs = {"x": [torch.randn(16, 1, rows, 128)], "t": torch.tensor([0.5]), "cap_feats": [torch.randn(128, 2560)]}
    return Step(f"Z-Image, 4 + {blocks} blocks, {32 * rows} + 128 tokens", _finish(model), inputs)


def hunyuan_video(shrink: int) -> Step:
    from diffusers import HunyuanVideoTransformer3DModel

    double, single, frames, rows = 2, max(2, 4 // shrink), max(1, 9 // shrink), max(8, 68 // shrink)
    model = HunyuanVideoTransformer3DModel(
        num_layers=double, num_single_layers=single, num_attention_heads=max(3, 24 // shrink)
    )
    inputs = {
        "hidden_states": torch.randn(1, 16, frames, rows, 120), "encoder_hidden_states": torch.randn(1, 256, 4096),
        "timestep": torch.tensor([500.0]), "encoder_attention_mask": _prompt_mask(256),
        "pooled_projections": torch.randn(1, 768), "guidance": torch.tensor([6000.0]),
    }  # fmt: skip
    return Step(f"HunyuanVideo, {double} + {single} blocks, {frames * rows * 30} + 256 tokens", _finish(model), inputs)


def minimax_h3(shrink: int) -> Step:
    from diffusers import MiniMaxH3Transformer3DModel

    blocks, length = max(2, 6 // shrink), 16384 // shrink
    text, audio = length // 32, length // 32
    model = MiniMaxH3Transformer3DModel(
        num_layers=blocks, num_attention_heads=max(3, 56 // shrink), hidden_size=5376 // shrink, ffn_dim=14336 // shrink
    )
    token = torch.arange(length)
    tags = torch.where(token < text, 1, torch.where(token < text + audio, 2, 0))  # text, audio, video
    inputs = {
        "hidden_states": torch.randn(1, length - text - audio, 96),
        "audio_hidden_states": torch.randn(1, audio, 32),
        "encoder_hidden_states": torch.randn(1, text, 5120),
        "timestep": torch.tensor([0.5, 0.25]).float(),
        "timestep_indices": (tags == 2).long(),
        "token_tags": tags,
        "position_ids": torch.stack((token // 1024, token // 32 % 32, token % 32), 1).float(),
        "video_indices": token[text + audio :],
        "audio_indices": token[text : text + audio],
        "text_indices": token[:text],
    }
    return Step(f"MiniMax H3, {blocks} blocks, {length} tokens", _finish(model), inputs)


def llama(shrink: int) -> Step:
    from transformers import LlamaConfig, LlamaForCausalLM

    layers, length, groups = max(2, 8 // shrink), 4096 // shrink, max(1, 8 // shrink)
    config = LlamaConfig(
        hidden_size=512 * groups, intermediate_size=1792 * groups, num_hidden_layers=layers,
        num_attention_heads=4 * groups, num_key_value_heads=groups, max_position_embeddings=8192,
    )  # fmt: skip
    inputs = {"input_ids": torch.randint(32000, (1, length)), "use_cache": False, "logits_to_keep": 1}
    return Step(f"Llama, {layers} layers, prompt of {length} tokens", _finish(LlamaForCausalLM(config)), inputs)


MODELS: dict[str, Callable[[int], Step]] = {
    **{make.__name__: make for make in (flux, flux2, qwen_image, krea2, z_image)},
    "flux_512": partial(flux, image=1024),  # pixels a side, where the host's time counts
    "wan21": partial(_wan, "Wan 2.1 1.3B", 12, 8960, 6, (16, 21, 60, 104), False),
    "wan22": partial(_wan, "Wan 2.2 5B", 24, 14336, 4, (48, 31, 44, 80), True),
    **{make.__name__: make for make in (ltx, ltx2, hunyuan_video, minimax_h3, llama)},
}


def build(name: str, device: torch.device, dtype: torch.dtype, shrink: int = 1) -> Step:
    """Made on the device and in the dtype, since a full-size model would not fit in fp32 first."""
    torch.manual_seed(0)
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with device:
            return MODELS[name](shrink)
    finally:
        torch.set_default_dtype(default)
