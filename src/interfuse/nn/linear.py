"""A linear layer with a quantized weight."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from interfuse.ops.activation import quantize
from interfuse.ops.linear import input_format, linear
from interfuse.ops.quantized import Quantized, check_storage

_SCALES = ("scales", "tensor_scale", "input_scale")


def _text(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def _parse(extra_state: Tensor) -> dict[str, Any]:
    return json.loads(bytes(extra_state.byte().tolist()))


class Linear(nn.Linear):
    """`interfuse.linear` with a weight of its own. It is a `torch.nn.Linear`, so that LoRA libraries wrap it.

    Its parts are plain parameters and buffers, which offloading can move. `weight` is a view of them.

    Args:
        input_scale: a calibrated tensor scale for NVFP4 activations, which saves the pass that would find one.
        weight_only: leave the activations alone, even where the device could multiply the format.
    """

    scales: Tensor | None
    tensor_scale: Tensor | None
    input_scale: Tensor | None
    dtype_probe: Tensor

    def __init__(
        self,
        weight: Quantized,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
        weight_only: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        if not isinstance(weight, Quantized) or len(weight.shape) != 2:
            raise TypeError(f"weight must be a Quantized [N, K], got {weight!r:.60}; see Linear.from_linear")
        check_storage("weight", weight.format, weight.shape, weight.codes, weight.scales, weight.tensor_scale)
        self.format, self.weight_only = weight.format, weight_only
        self.out_features, self.in_features = weight.shape
        self.codes = nn.Parameter(weight.codes, requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), requires_grad=False))
        for name, scale in zip(_SCALES, (weight.scales, weight.tensor_scale, input_scale), strict=True):
            self.register_buffer(name, scale)
        self.register_buffer("dtype_probe", weight.codes.new_empty(0, dtype=weight.dtype), persistent=False)

    @classmethod
    def from_linear(cls, layer: nn.Linear, format: str) -> Linear:
        return cls(quantize(layer.weight.detach(), format), layer.bias).train(layer.training)

    @property
    def compute_dtype(self) -> torch.dtype:
        """It follows `.to()`. PEFT makes its adapters in it."""
        return self.dtype_probe.dtype

    @property
    def weight(self) -> Quantized:  # type: ignore[override]
        # Read from the module's tables: through its attributes this would take as long as a launch.
        held: Any = self._buffers
        parts = self._parameters["codes"], held["scales"], held["tensor_scale"]
        return Quantized(self.format, (self.out_features, self.in_features), held["dtype_probe"].dtype, *parts)  # type: ignore[arg-type]

    def wanted_input(self, dtype: torch.dtype) -> tuple[str | None, Tensor | None]:
        """The `quantize` and `tensor_scale` with which a producer can hand this layer its input."""
        if self.weight_only:
            return None, None
        codes: Any = self._parameters["codes"]
        format = input_format(self.format, (self.out_features, self.in_features), codes.device, dtype)
        return format, self.input_scale if format == "nvfp4" else None

    def forward(self, x: Any, **stages: Any) -> Tensor:  # type: ignore[override]
        """x is a tensor or a `Quantized`; `stages` are the keywords of `interfuse.linear`."""
        if self.format == "nvfp4" and isinstance(x, Tensor) and self.wanted_input(x.dtype)[1] is not None:
            x = quantize(x, "nvfp4", tensor_scale=self.input_scale)
        bias: Any = self._parameters["bias"]
        bias = bias if bias is None or bias.dtype == x.dtype else bias.to(x.dtype)
        return linear(x, self.weight, bias, weight_only=self.weight_only, **stages)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        """Scales move with the module, but a cast would round them."""
        scales = [getattr(self, name) for name in _SCALES]
        super()._apply(fn, recurse)
        for name, before in zip(_SCALES, scales, strict=True):
            if before is not None and getattr(self, name).dtype != before.dtype:
                setattr(self, name, before.to(getattr(self, name).device))
        return self

    def get_extra_state(self) -> Tensor:
        """What the codes mean, as JSON in a tensor, so that whatever saves a state dict saves this too."""
        return _text(json.dumps({"format": self.format, "weight_only": self.weight_only}))

    def set_extra_state(self, state: Tensor) -> None:
        self.weight_only = _parse(state)["weight_only"]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """A loader that knows no formats would make up a missing weight, but it refuses one of the wrong shape."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = _text("quantized; read this file with interfuse.load_checkpoint")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        # Formats can share their shapes, so nothing else would notice. Checked before anything is overwritten.
        stored = state_dict.get(f"{prefix}_extra_state")
        if stored is not None and (format := _parse(stored)["format"]) != self.format:
            raise ValueError(f"{prefix}codes is {format} in the state dict and {self.format} in the model")
        if stored is not None:
            state_dict.pop(f"{prefix}weight", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"
