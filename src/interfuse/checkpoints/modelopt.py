"""NVIDIA ModelOpt's NVFP4 layers. They have ComfyUI's key names, but the low half of a byte comes first."""

from interfuse.checkpoints.files import Checkpoint
from interfuse.checkpoints.layers import Layer, Shape, block_scale_order, optional_scalar, read_blocks, scalar


def read_nvfp4(file: Checkpoint, name: str, shape: Shape, single_file_export: bool) -> Layer:
    """Its single-file export swizzles the scales and lists the layers in the header; its usual one does neither."""
    swizzled = block_scale_order(file, f"{name}.weight_scale", shape, 16)
    swizzled = single_file_export if swizzled is None else swizzled
    return read_blocks(file, f"{name}.weight", f"{name}.weight_scale", shape, "nvfp4", swizzled)._replace(
        tensor_scale=scalar(file, f"{name}.weight_scale_2"), input_scale=optional_scalar(file, f"{name}.input_scale")
    )
