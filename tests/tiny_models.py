"""Tiny random instances of the supported models, with the inputs of one forward pass.

Every parameter is non-trivial, the batch is 2, widths are no powers of two, token counts are odd and timesteps differ
between samples, so that a dropped weight, a wrong stride or a wrong modulation row changes the result.
"""

import torch

B, HEADS, HEAD_DIM, TEXT, TEXT_DIM, IMAGE = 2, 3, 32, 7, 24, 15
WIDTH = HEADS * HEAD_DIM


def _ids(tokens):
    return torch.randint(0, 12, (tokens, 3)).float()


def flux(rand):
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=8, num_layers=2, num_single_layers=2, attention_head_dim=HEAD_DIM, num_attention_heads=HEADS,
        joint_attention_dim=TEXT_DIM, pooled_projection_dim=16, guidance_embeds=True, axes_dims_rope=(8, 12, 12),
    )  # fmt: skip
    return model, {
        "hidden_states": rand(B, IMAGE, 8),
        "encoder_hidden_states": rand(B, TEXT, TEXT_DIM),
        "pooled_projections": rand(B, 16),
        "timestep": torch.tensor([0.25, 0.5]),  # times 1000, these stay exact in bf16
        "guidance": torch.tensor([4.0, 2.0]),
        "img_ids": _ids(IMAGE),
        "txt_ids": _ids(TEXT),
    }


def flux_controlnet(rand):
    model, inputs = flux(rand)
    inputs["controlnet_block_samples"] = [rand(B, IMAGE, WIDTH) for _ in range(2)]
    inputs["controlnet_single_block_samples"] = [rand(B, IMAGE, WIDTH)]
    return model, inputs


def minimax_h3(rand):
    from diffusers import MiniMaxH3Transformer3DModel

    # As in the real model, the heads are wider than the stream and three quarters of each turns.
    model = MiniMaxH3Transformer3DModel(
        num_attention_heads=HEADS, attention_head_dim=HEAD_DIM, hidden_size=80, num_layers=2, num_refiner_layers=1,
        ffn_dim=160, in_channels=2, audio_in_channels=4, text_dim=TEXT_DIM, freq_dim=32, time_embed_hidden_dim=48,
        time_embed_dim=40, rope_freq_dim=4,
    )  # fmt: skip
    tags = torch.tensor([1] * TEXT + [0] * 5 + [2] * 9 + [0] * 10)  # 0 video, 1 text, 2 audio
    video, text, audio = ((tags == tag).nonzero().flatten() for tag in range(3))
    return model, {
        "hidden_states": rand(B, IMAGE, 8),
        "audio_hidden_states": rand(B, 9, 4),
        "encoder_hidden_states": rand(B, TEXT, TEXT_DIM),
        "timestep": torch.tensor([0.25, 0.5, 1.0]),
        "timestep_indices": torch.tensor([0] * TEXT + [2] * 5 + [1] * 9 + [0] * 10),
        "token_tags": tags,
        "position_ids": _ids(len(tags)),
        "video_indices": video,
        "audio_indices": audio,
        "text_indices": text,
    }


def llama(rand):
    from transformers import LlamaConfig, LlamaForCausalLM

    # The default initializer_range leaves attention almost uniform, which would hide RoPE errors.
    config = LlamaConfig(
        vocab_size=64, hidden_size=WIDTH, intermediate_size=160, num_hidden_layers=2, max_position_embeddings=128,
        initializer_range=0.15, num_attention_heads=6, num_key_value_heads=2, head_dim=HEAD_DIM,
    )  # fmt: skip
    return LlamaForCausalLM(config), {
        "input_ids": torch.randint(0, 64, (B, TEXT)),
        "attention_mask": (torch.arange(TEXT)[None] < torch.tensor([[TEXT], [TEXT - 3]])).long(),
        "position_ids": torch.arange(TEXT)[None] * torch.tensor([[1], [3]]),
    }


MODELS = {make.__name__: make for make in (flux, flux_controlnet, minimax_h3, llama)}


def build(name, device="cpu", dtype=torch.float32, seed=0):
    """The same weights and inputs for any device and dtype. What from_pretrained keeps in fp32 stays so."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.manual_seed(seed)
        model, inputs = MODELS[name](lambda *shape: torch.randn(shape).to(device, dtype))
        keep = set(getattr(model, "_keep_in_fp32_modules", None) or ())
        for key, weight in model.eval().requires_grad_(False).named_parameters():
            if weight.min() == weight.max():
                weight.add_(0.3 * torch.randn_like(weight))
            weight.data = weight.data.to(torch.float32 if keep & set(key.split(".")) else dtype)
    return model.to(device), {key: v.to(device) if torch.is_tensor(v) else v for key, v in inputs.items()}


def predict(model, inputs):
    """All of a model's predictions as one fp32 vector."""
    out = model(**inputs)
    return torch.cat([out[key].float().flatten() for key in ("sample", "audio_sample", "logits") if key in out])


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
