"""Telling which tool wrote a layer, from its keys and from what the file says of itself."""

import torch

from interfuse.checkpoints import comfyui, compressed_tensors, modelopt, native
from interfuse.checkpoints.files import Checkpoint, CheckpointError, section
from interfuse.checkpoints.layers import Layer, Shape, ambiguous, block_scale_order, expect, optional_scalar, read_8bit

PRODUCERS = ("comfyui", "modelopt", "compressed-tensors", "deepseek", "minimax")
_METHODS = ("modelopt", "compressed-tensors", "fp8")  # in config.json; "fp8" is DeepSeek's
_UNSUPPORTED = {
    "_weight_qdata": "torchao",
    "qweight": "GPTQ or AWQ",
    "weight.absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
}
_SCALES = (".weight_scale", ".weight_scale_inv", ".input_scale")


def _evident_producer(file: Checkpoint) -> str | None:
    method, claim = str(file.config.get("quant_method") or "").lower(), file.metadata.get("producer", "").lower()
    if method and method not in _METHODS:
        raise CheckpointError(
            f"config.json says that the weights are quantized with {method:.60}, which is not supported"
        )
    if any(key.endswith((".comfy_quant", "scaled_fp8")) for key in file.files) or "comfy" in claim:
        return "comfyui"
    return next((name for name in _METHODS[:2] if name == method or name in claim), None)


class Reader:
    """`prefix` leads the model's names in the file."""

    def __init__(self, file: Checkpoint, prefix: str, producer: str | None) -> None:
        native.check_version(file)
        self.file, self.prefix, self.producer = file, prefix, producer or _evident_producer(file)
        self.listed = comfyui.header_markings(file)
        self.has_scales = bool(file.config) or any(key.endswith(_SCALES) for key in file.files)

    def read(self, name: str, shape: Shape) -> Layer | None:
        """None if the layer is not quantized."""
        file = self.file
        for suffix, tool in _UNSUPPORTED.items():
            if f"{name}.{suffix}" in file:
                raise CheckpointError(f"{name} was quantized by {tool}, which is not supported")
        if f"{name}.codes" in file:
            return native.read(file, name, shape)
        if f"{name}.weight_packed" in file:
            return compressed_tensors.read_nvfp4(file, name, shape)

        own = comfyui.own_marking(file, name, self.prefix)
        listed = section(self.listed, name if name in self.listed else name.removeprefix(self.prefix), comfyui.HEADER)
        dtype = file[f"{name}.weight"].dtype
        if (
            dtype == torch.uint8
            and listed.get("format", "nvfp4") == "nvfp4"
            and (own is None or self.producer == "modelopt")
        ):
            return self._nvfp4(name, shape, listed)
        if listed or own is not None:
            return comfyui.read(file, name, shape, listed or own or {})
        return None if dtype.itemsize > 1 else self._unmarked_8bit(name, shape)

    def _nvfp4(self, name: str, shape: Shape, listed: dict[str, object]) -> Layer:
        """The keys, and even the header, can be the same for both producers."""
        in_plain_rows = block_scale_order(self.file, f"{name}.weight_scale", shape, 16) is False
        if self.producer == "modelopt" or in_plain_rows:
            return modelopt.read_nvfp4(self.file, name, shape, single_file_export=bool(listed))
        if self.producer != "comfyui":
            raise ambiguous(name, "which half of a byte comes first", "comfyui", "modelopt")
        return comfyui.read(self.file, name, shape, listed | {"format": "nvfp4"})

    def _unmarked_8bit(self, name: str, shape: Shape) -> Layer:
        file, key = self.file, f"{name}.weight"
        scale_key = f"{name}.weight_scale_inv" if f"{name}.weight_scale_inv" in file else f"{name}.weight_scale"
        if file[key].dtype not in (torch.float8_e4m3fn, torch.int8):
            raise CheckpointError(f"{name} is in {file[key].dtype}, which is not supported")
        if scale_key not in file and file[key].dtype != torch.int8:
            return self._plain_cast(name, shape)
        if file[scale_key].dtype.itemsize == 1:
            swizzled = block_scale_order(file, scale_key, shape, 32)
            if swizzled is None and self.producer is None:
                raise ambiguous(name, "whether the scales are swizzled", "comfyui", "compressed-tensors")
            if swizzled or (swizzled is None and self.producer == "comfyui"):
                return comfyui.read(file, name, shape, {"format": "mxfp8"})
            return compressed_tensors.read_mxfp8(file, name, shape)
        if file.config.get("weight_block_size") not in (None, [128, 128], [1, 128]):
            raise CheckpointError(
                f"config.json gives blocks of {file.config['weight_block_size']!r:.60}; "
                "only [128, 128] and [1, 128] are supported"
            )
        if (zero := f"{name}.weight_zero_point") in file and file[zero].flatten().view(torch.uint8).any():
            raise CheckpointError(f"{name} has zero points, which are not supported")
        return read_8bit(file, name, scale_key, shape)._replace(
            input_scale=optional_scalar(file, f"{name}.input_scale")
        )

    def _plain_cast(self, name: str, shape: Shape) -> Layer:
        """ComfyUI also ships FP8 with no scales. A scaled weight reaches the top of the range; a real one does not."""
        key = f"{name}.weight"
        codes = expect(key, self.file[key], (torch.float8_e4m3fn,), shape).view(torch.uint8)
        looks_scaled = self.file.dry and (self.file.read(key).view(torch.uint8) & 0x7F).max() >= 0x76  # 224
        if looks_scaled or (self.has_scales and self.producer != "comfyui"):
            raise CheckpointError(f"{name}.weight_scale is missing")
        return Layer("fp8_tensor", codes, None, torch.ones((), dtype=torch.float32, device="cpu"))
