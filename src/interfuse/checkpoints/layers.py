"""A quantized layer as the readers hand it over: row by row, so that its rows can be picked and reordered."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interfuse.checkpoints.files import Checkpoint, CheckpointError, parse_json
from interfuse.formats import FORMATS
from interfuse.formats.swizzle import swizzle, swizzled_shape, unswizzle
from interfuse.ops.quantized import Quantized

Shape = tuple[int, int]
_SCALE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FIRST_BAD_SCALE: dict[str | None, float] = {"fp32": torch.inf, "e4m3": 0x7F, "e8m0": 0xFF}


class Layer(NamedTuple):
    format: str
    codes: Tensor
    scales: Tensor | None = None  # never swizzled
    tensor_scale: Tensor | None = None
    input_scale: Tensor | None = None
    weight_only: bool = False

    def with_rows(self, pick: Callable[[Tensor], Tensor]) -> "Layer":
        return self._replace(codes=pick(self.codes), scales=None if self.scales is None else pick(self.scales))

    def weight(self, shape: Shape, dtype: torch.dtype) -> Quantized:
        scales = swizzle(self.scales) if self.scales is not None and FORMATS[self.format].swizzled else self.scales
        return Quantized(self.format, shape, dtype, self.codes, scales, self.tensor_scale)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def expect(key: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
    if tensor.dtype not in dtypes:
        raise CheckpointError(f"{key} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if shapes and tuple(tensor.shape) not in shapes:
        raise CheckpointError(f"{key} must have shape {shapes[0]} to fit the model, got {tuple(tensor.shape)}")
    return tensor


def sound_scales(key: str, scales: Tensor, encoding: str | None = "fp32") -> Tensor:
    """Those of 8 bits come as bytes, and without their padding, which other tools may leave unwritten."""
    if not ((scales >= 0) & (scales < _FIRST_BAD_SCALE[encoding])).all():
        raise CheckpointError(f"{key} holds a scale that is negative or not finite")
    return scales


def float_scales(file: Checkpoint, key: str) -> Tensor:
    return sound_scales(key, expect(key, file[key], _SCALE_DTYPES).float())


def json_tensor(file: Checkpoint, key: str) -> dict[str, Any]:
    return parse_json(expect(key, file[key], (torch.uint8,)).numpy().tobytes(), key)


def scalar(file: Checkpoint, key: str) -> Tensor:
    scale = float_scales(file, key)
    if scale.numel() != 1:
        raise CheckpointError(f"{key} must hold one number, got shape {tuple(scale.shape)}")
    return scale.reshape(())


def optional_scalar(file: Checkpoint, key: str) -> Tensor | None:
    return scalar(file, key) if key in file else None


def read_8bit(file: Checkpoint, name: str, scale_key: str, shape: Shape) -> Layer:
    """FP8 or INT8 with float scales, whose shape tells what each covers."""
    (rows, depth), key = shape, f"{name}.weight"
    codes, scales = expect(key, file[key], (torch.float8_e4m3fn, torch.int8), shape), float_scales(file, scale_key)
    per_row = tuple(scales.shape) in ((rows,), (rows, 1))
    if codes.dtype == torch.int8:
        if not per_row and scales.numel() != 1:
            raise CheckpointError(
                f"{scale_key} has shape {tuple(scales.shape)}; INT8 is read with a scale per row or tensor"
            )
        return Layer("int8", codes, scales.reshape(-1, 1).expand(rows, 1))
    codes, blocks = codes.view(torch.uint8), -(-depth // 128)
    if scales.numel() == 1:
        return Layer("fp8_tensor", codes, None, scales.reshape(()))
    if per_row:
        return Layer("fp8", codes, scales.reshape(rows, 1))
    scales = scales[:, 0, :, 0] if scales.dim() == 4 and scales.shape[1] == scales.shape[3] == 1 else scales
    if tuple(scales.shape) not in ((rows, blocks), (-(-rows // 128), blocks)):
        raise CheckpointError(
            f"{scale_key} has shape {tuple(scales.shape)}: no scale per tensor, row, or block of 128 for {shape}"
        )
    return Layer("fp8_block", codes, scales if len(scales) == rows else scales.repeat_interleave(128, 0)[:rows])


def block_scale_order(file: Checkpoint, key: str, shape: Shape, block: int) -> bool | None:
    """Whether block scales are swizzled, or None if their shape would be the same either way."""
    plain, found = (shape[0], -(-shape[1] // block)), tuple(file[key].shape)
    return None if found == plain == swizzled_shape(*plain) else found != plain


def read_blocks(
    file: Checkpoint, key: str, scale_key: str, shape: Shape, format: str, swizzled: bool, high_first: bool = False
) -> Layer:
    """NVFP4 or MXFP8, without the tensor scale. The codes may be padded to whole blocks along both axes."""
    (rows, depth), block = shape, FORMATS[format].block
    per_byte, dtype = (2, torch.uint8) if format == "nvfp4" else (1, torch.float8_e4m3fn)
    width = _round_up(depth, block) // 2 if format == "nvfp4" else depth
    padded = _round_up(rows, block), _round_up(depth, block) // per_byte
    codes = expect(key, file[key], (dtype,), (rows, width), padded).view(torch.uint8)[:rows, :width]
    if high_first:
        codes = codes << 4 | codes >> 4

    plain = rows, -(-depth // block)
    dtypes = torch.uint8, torch.float8_e4m3fn if format == "nvfp4" else torch.float8_e8m0fnu
    scales = expect(scale_key, file[scale_key], dtypes, swizzled_shape(*plain) if swizzled else plain).view(torch.uint8)
    scales = unswizzle(scales)[:rows, : plain[1]] if swizzled else scales
    return Layer(format, codes, sound_scales(scale_key, scales, FORMATS[format].scale))


def ambiguous(name: str, what: str, *producers: str) -> CheckpointError:
    options = " or ".join(f"producer={producer!r}" for producer in producers)
    return CheckpointError(
        f"the file does not say {what} in {name}, and a wrong guess would give noise; pass {options}"
    )
