"""ComfyUI's layers. Each is marked by a tensor of its own, by an entry in the header, or by the file's `scaled_fp8`."""

from typing import Any

import torch

from interfuse.checkpoints.files import Checkpoint, CheckpointError, flag, parse_json, section
from interfuse.checkpoints.layers import (
    Layer,
    Shape,
    expect,
    json_tensor,
    optional_scalar,
    read_8bit,
    read_blocks,
    scalar,
)
from interfuse.formats import FORMATS

HEADER = "_quantization_metadata"
_ROTATED = {format.rotation: name for name, format in FORMATS.items() if format.rotation}


def header_markings(file: Checkpoint) -> dict[str, Any]:
    return section(parse_json(file.metadata[HEADER], HEADER), "layers", HEADER) if HEADER in file.metadata else {}


def own_marking(file: Checkpoint, name: str, prefix: str) -> dict[str, Any] | None:
    """The two markings that only ComfyUI writes."""
    if (key := f"{name}.comfy_quant") in file:
        return json_tensor(file, key)
    if f"{name}.scale_weight" in file:
        legacy = f"{prefix}scaled_fp8"
        return {"format": "float8_e4m3fn", "full_precision_matrix_mult": legacy in file and file[legacy].numel() == 2}
    return None


def read(file: Checkpoint, name: str, shape: Shape, marking: dict[str, Any]) -> Layer:
    key, legacy = f"{name}.weight", f"{name}.scale_weight" in file
    scale_key = f"{name}.scale_weight" if legacy else f"{name}.weight_scale"
    # Some converters leave the format out. These two dtypes with float scales can mean only one thing.
    format = marking.get("format") or {torch.int8: "int8_tensorwise", torch.float8_e4m3fn: "float8_e4m3fn"}.get(
        file[key].dtype
    )
    if format in ("nvfp4", "mxfp8"):
        layer = read_blocks(file, key, scale_key, shape, format, swizzled=True, high_first=format == "nvfp4")
        layer = layer._replace(tensor_scale=scalar(file, f"{name}.weight_scale_2") if format == "nvfp4" else None)
    elif format in ("float8_e4m3fn", "int8_tensorwise"):
        expect(key, file[key], (torch.int8 if format == "int8_tensorwise" else torch.float8_e4m3fn,))
        layer = read_8bit(file, name, scale_key, shape)
    else:
        raise CheckpointError(f"{name} is in the format {format!r:.60}, which is not supported")

    options = section(marking, "params", name) | marking
    if flag(options, "convrot", name):
        size = options.get("convrot_groupsize", 256)
        if layer.format != "int8" or size not in tuple(_ROTATED) or shape[1] % size:
            raise CheckpointError(
                f"{name} has ConvRot in groups of {size!r:.60} on {format} {shape}, which is not supported"
            )
        layer = layer._replace(format=_ROTATED[size])
    input_scale = optional_scalar(file, f"{name}.scale_input" if legacy else f"{name}.input_scale")
    return layer._replace(input_scale=input_scale, weight_only=flag(options, "full_precision_matrix_mult", name))
