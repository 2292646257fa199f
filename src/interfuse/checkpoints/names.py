"""Where each module lies in a file: under a prefix, or under MiniMax H3's original names and row orders."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interfuse.checkpoints.files import Checkpoint, CheckpointError
from interfuse.checkpoints.layers import ambiguous

PREFIXES = ("model.diffusion_model.", "diffusion_model.", "_orig_mod.")  # the last is from torch.compile's wrapper
QKV_LAYOUTS = {"comfyui": "stacked", "minimax": "interleaved"}  # [3, heads, d] or [heads, 3, d]

# From diffusers' name to the original. Each is tried once, in this order.
_H3_RENAMES = (
    (r"^transformer_blocks\.", "blocks."),
    (r"^token_refiner\.refiner_blocks\.", "token_refiner.blocks."),
    (r"^proj_in$", "video_patch_proj"),
    (r"^audio_proj_in$", "audio_patch_proj"),
    (r"^context_embedder$", "condition_proj"),
    (r"^time_embedder\.linear_1$", "time_embedder.proj_in"),
    (r"^time_embedder\.linear_2$", "time_embedder.proj_out"),
    (r"^norm_out\.norm$", "final_layer.norm"),
    (r"^norm_out\.linear$", "final_layer.adaln_proj.linear"),
    (r"^proj_out$", "final_layer.video_out"),
    (r"^audio_proj_out$", "final_layer.audio_out"),
    (r"\.attn\.norm_([qk])$", r".attn.\1_norm"),
    (r"\.attn\.to_out\.0$", ".attn.out_proj"),
    (r"\.attn\.to_(q|k|v|qkv)$", ".attn.qkv_proj"),
    (r"\.ff\.net\.0\.proj$", ".mlp.fc1"),
    (r"\.ff\.net\.2$", ".mlp.fc2"),
)


class Source(NamedTuple):
    name: str
    share: int = 1  # the module has this fraction of the stored rows
    pick: Callable[[Tensor], Tensor] = lambda rows: rows


def prefix_of(file: Checkpoint) -> str:
    return next((prefix for prefix in PREFIXES if any(key.startswith(prefix) for key in file.files)), "")


def sources(
    model: Any, file: Checkpoint, prefix: str, qkv_layout: str | None, layer: int | None
) -> Callable[[str], Source]:
    """A function from a module's name to where it is stored. With `layer`, the model is that block of the file's."""
    within = "" if layer is None else f"transformer_blocks.{layer}."
    is_h3 = hasattr(model, "token_refiner") or layer is not None
    if not is_h3 or not any(re.match(rf"{re.escape(prefix)}blocks\.\d+\.attn\.qkv_proj\.", key) for key in file.files):
        return lambda name: Source(f"{prefix}{within}{name}".rstrip("."))
    if f"{prefix}adaln_t_table" in file:
        raise CheckpointError("this is a pruned H3 checkpoint, whose table of timesteps the model has no place for")
    if qkv_layout is None:
        raise ambiguous("qkv_proj", "whether q, k and v are stacked or interleaved by head", *QKV_LAYOUTS)

    def qkv_rows(rows: Tensor, parts: str) -> Tensor:
        heads = next(module.heads for module in model.modules() if hasattr(module, "heads"))
        split = (
            rows.unflatten(0, (3, heads, -1))
            if qkv_layout == "stacked"
            else rows.unflatten(0, (heads, 3, -1)).transpose(0, 1)
        )
        return torch.cat([split["qkv".index(part)].flatten(0, 1) for part in parts])

    def source(name: str) -> Source:
        original = within + name
        for pattern, replacement in _H3_RENAMES:
            original = re.sub(pattern, replacement, original)
        if original.endswith(".qkv_proj"):
            parts = name.rpartition("to_")[2]
            return Source(prefix + original, 3 // len(parts), lambda rows: qkv_rows(rows, parts))
        if original.endswith(".fc1"):  # the original has the gate first
            return Source(prefix + original, 1, lambda rows: rows.roll(len(rows) // 2, 0))
        return Source(f"{prefix}{original}".rstrip("."))

    return source
