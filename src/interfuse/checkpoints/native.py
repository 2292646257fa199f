"""Our own checkpoints: the model's tensors under their own names, with each quantized layer's format beside it."""

import json
import os
from pathlib import Path
from uuid import uuid4

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from interfuse.checkpoints.files import Checkpoint, CheckpointError, flag, parse_json
from interfuse.checkpoints.layers import Layer, Shape, expect, json_tensor, optional_scalar, scalar, sound_scales
from interfuse.formats import FORMATS, parts
from interfuse.formats.swizzle import unswizzle
from interfuse.nn import Linear

HEADER, VERSION = "interfuse", 1


def save_checkpoint(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model, quantized or not, as one safetensors file. It appears whole or not at all."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    tensors: dict[str, Tensor] = {}
    storages = set()
    # Computed buffers are saved too, since a model on the meta device has no values for them. Tied weights come once.
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta or type(tensor) not in (Tensor, nn.Parameter) or ".base_layer." in key:
            raise ValueError(
                f"{key} is offloaded, wrapped by a LoRA or held by another library; undo that before saving"
            )
        if not key.endswith("dtype_probe"):
            storage = tensor.device, tensor.untyped_storage().data_ptr()
            tensors[key] = (tensor.clone() if storage in storages else tensor).detach().contiguous()
            storages.add(storage)
    for name, layer in model.named_modules():
        if isinstance(layer, Linear):
            tensors[f"{name}._extra_state"] = layer.get_extra_state()
    tensors = {key.replace("_orig_mod.", ""): tensor for key, tensor in tensors.items()}  # torch.compile's wrappers
    path = Path(path).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"path must name a file in an existing folder, got {path}")
    draft = path.with_name(f".{uuid4().hex}.tmp")
    try:
        save_file(tensors, draft, {"format": "pt", HEADER: json.dumps({"version": VERSION})})
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_version(file: Checkpoint) -> None:
    version = parse_json(file.metadata[HEADER], "the header").get("version") if HEADER in file.metadata else VERSION
    if version != VERSION:
        raise CheckpointError(
            f"the file's header gives format version {version!r:.60}, and this release reads {VERSION}"
        )


def read(file: Checkpoint, name: str, shape: Shape) -> Layer:
    entry = json_tensor(file, f"{name}._extra_state")
    if entry.get("format") not in tuple(FORMATS):
        raise CheckpointError(f"{name} is in the format {entry.get('format')!r:.60}, which is not supported")
    file.unused.discard(f"{name}.weight")  # a state dict has a notice there
    format = FORMATS[entry["format"]]
    codes, scales = (
        part and expect(f"{name}.{key}", file[f"{name}.{key}"], (part.dtype,), part.shape)
        for key, part in zip(("codes", "scales"), parts(format, shape), strict=True)
    )
    if isinstance(scales, torch.Tensor):
        scales = unswizzle(scales)[: shape[0], : -(-shape[1] // format.block)] if format.swizzled else scales
        sound_scales(f"{name}.scales", scales, format.scale)
    tensor_scale = scalar(file, f"{name}.tensor_scale") if format.tensor_range else None
    input_scale = optional_scalar(file, f"{name}.input_scale")
    return Layer(entry["format"], codes, scales, tensor_scale, input_scale, flag(entry, "weight_only", name))  # type: ignore[arg-type]
