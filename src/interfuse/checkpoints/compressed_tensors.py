"""compressed-tensors' block formats. Their scales are in plain rows, and their tensor scales are reciprocals."""

from interfuse.checkpoints.files import Checkpoint, CheckpointError
from interfuse.checkpoints.layers import Layer, Shape, optional_scalar, read_blocks, scalar, sound_scales


def read_nvfp4(file: Checkpoint, name: str, shape: Shape) -> Layer:
    if f"{name}.weight_shape" in file or not file[f"{name}.weight_scale"].dtype.is_floating_point:
        raise CheckpointError(f"{name} holds packed integers or MXFP4, which are not supported")
    layer = read_blocks(file, f"{name}.weight_packed", f"{name}.weight_scale", shape, "nvfp4", swizzled=False)
    weight_scale, input_scale = (
        scalar(file, f"{name}.weight_global_scale"),
        optional_scalar(file, f"{name}.input_global_scale"),
    )
    return layer._replace(
        tensor_scale=sound_scales(f"the reciprocal of {name}.weight_global_scale", 1 / weight_scale),
        input_scale=sound_scales(f"the reciprocal of {name}.input_global_scale", 1 / input_scale)
        if input_scale
        else None,
    )


def read_mxfp8(file: Checkpoint, name: str, shape: Shape) -> Layer:
    return read_blocks(file, f"{name}.weight", f"{name}.weight_scale", shape, "mxfp8", swizzled=False)
