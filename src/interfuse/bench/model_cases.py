"""The libraries' own model classes, with random weights and the inputs of one step.

At `shrink` 1 they have their real width. Larger values give models that a CPU can run.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Step(NamedTuple):
    name: str
    model: Any
    inputs: dict[str, Any]

    def run(self) -> Tensor:
        return self.model(**self.inputs, return_dict=False)[0]


def _finish(model: nn.Module) -> nn.Module:
    """Give norms weights other than one, and keep in fp32 what from_pretrained would."""
    keep = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        if weight.dim() == 1 and name.endswith("weight"):
            weight.add_(0.1 * torch.randn_like(weight))
        if keep & set(name.split(".")):
            weight.data = weight.data.float()
    return model


def flux(shrink: int) -> Step:
    from diffusers import FluxTransformer2DModel

    double, single, image, text = max(2, 19 // shrink), max(2, 38 // shrink), 4096 // shrink, 512 // shrink
    model = FluxTransformer2DModel(
        num_layers=double, num_single_layers=single, num_attention_heads=max(3, 24 // shrink), guidance_embeds=True
    )
    token = torch.arange(image)
    inputs = {
        "hidden_states": torch.randn(1, image, 64),
        "encoder_hidden_states": torch.randn(1, text, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([4.0]),
        "img_ids": torch.stack((0 * token, token // 64, token % 64), 1).float(),
        "txt_ids": torch.zeros(text, 3).float(),
    }
    return Step(f"Flux.1, {double} + {single} blocks, {image} + {text} tokens", _finish(model), inputs)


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


MODELS: dict[str, Callable[[int], Step]] = {"flux": flux, "minimax_h3": minimax_h3, "llama": llama}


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
