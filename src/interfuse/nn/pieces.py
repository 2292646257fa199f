"""The projections that blocks share.

A piece reaches into a child module only while that child is bare. Otherwise it calls the child, so that LoRA,
offloading and foreign quantization keep working.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from interfuse.backends.scaled import runs_hopper_kernels
from interfuse.formats import COARSE, FORMATS, STORES, format_of
from interfuse.nn.bare import is_bare
from interfuse.nn.linear import Linear
from interfuse.nn.stacking import Stack, together
from interfuse.ops.activation import activation, quantize
from interfuse.ops.linear import epilogue, linear
from interfuse.ops.quantized import Quantized

Activations = Tensor | Quantized  # quantized only on the way to a layer that `feeding` has asked

TILED_TOKENS = 1024  # with fewer, Hopper's tiles leave too many processors idle


def not_bare(parent: nn.Module, cls: type, *names: str) -> str | None:
    """An obstacle: the first of the named children that is hooked or replaced."""
    for name in names:
        if not is_bare(getattr(parent, name), cls):
            return f"{name} is hooked or replaced"
    return None


def feeding(dtype: torch.dtype, *layers: nn.Module) -> dict[str, Any]:
    """The keywords that make a producer quantize for these layers. Empty unless they all want the same."""
    if not all(is_bare(layer, Linear) for layer in layers):
        return {}
    format, tensor_scale = layers[0].wanted_input(dtype)  # type: ignore[operator]
    if format is None or any(layer.wanted_input(dtype)[0] != format for layer in layers[1:]):  # type: ignore[operator]
        return {}
    return {"quantize": format, "tensor_scale": tensor_scale if len(layers) == 1 else None}


def _is_tiled(x: Activations, tokens: int) -> bool:
    """Whether Hopper's kernels would do the work, which can write a slice of a layer's input and quantize it."""
    return runs_hopper_kernels(x.device) and x.dtype != torch.float32 and tokens >= TILED_TOKENS


def feeding_in_tiles(x: Activations, tokens: int, *layers: nn.Module) -> dict[str, Any]:
    """`feeding` for a matmul or attention that reads x. Empty unless that can quantize with no pass of its own."""
    if not _is_tiled(x, tokens):
        return {}
    return {"quantize": COARSE} if feeding(x.dtype, *layers).get("quantize") in ("fp8", "fp8_block") else {}


def feeding_from_heads(q: Tensor, *layers: nn.Module) -> dict[str, Any]:
    """The same for the attention of these queries, each of whose heads must be a block."""
    return feeding_in_tiles(q, q.shape[0] * q.shape[1], *layers) if q.shape[3] == STORES[COARSE].block else {}


def is_direct(layer: Any, x: Activations) -> bool:
    """Whether `linear` can do a layer's work."""
    if type(layer) is Linear or not is_bare(layer, nn.Linear):
        return type(layer) is Stack or is_bare(layer, Linear)
    device = x.device.type
    casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != x.dtype
    return layer.weight.dtype == x.dtype and not casts


def _direct(layer: Any, x: Activations, **stages: Any) -> Tensor:
    return linear(x, layer.weight, layer.bias, **stages) if type(layer) is nn.Linear else layer.forward(x, **stages)


def project(layer: Any, x: Activations, **stages: Any) -> Tensor:
    """`layer(x)`, followed by the given stages of `linear`."""
    return _direct(layer, x, **stages) if is_direct(layer, x) else epilogue(layer(x), **stages)


def project_all(layers: Sequence[Any], x: Activations) -> list[Tensor]:
    """One input through several layers. If they want it quantized and it is not, that is done once."""
    if len(joined := together(layers)) < len(layers):
        return _runs(project(joined[0], x), -1, [layer.out_features for layer in layers])
    if len(layers) > 1 and isinstance(x, Tensor) and (store := feeding(x.dtype, *layers)):
        x = quantize(x, store["quantize"])
    return [project(layer, x) for layer in layers]


def project_for(consumer: nn.Module, layer: Any, x: Activations, **stages: Any) -> Activations:
    """A projection and its activation, quantized if `consumer` wants that."""
    store = feeding_in_tiles(x, math.prod(x.shape[:-1]), consumer) or feeding(x.dtype, consumer)
    return project(layer, x, **stages, **store)


def project_streams(layers: Sequence[Any], streams: Sequence[Activations]) -> Tensor:
    """Each stream through its own layer, written straight into one sequence."""
    if not all(is_direct(layer, x) for layer, x in zip(layers, streams, strict=True)):
        return torch.cat([layer(x) for layer, x in zip(layers, streams, strict=True)], 1)
    joint, parts = joint_sequence(streams, layers[0].out_features)
    for layer, x, part in zip(layers, streams, parts, strict=True):
        _direct(layer, x, out=part)
    return joint


def is_splittable(layer: nn.Module, x: Activations) -> bool:
    """Whether slices of a layer's weight can be applied on their own."""
    return type(layer) is nn.Linear and is_direct(layer, x)


def fuses_swiglu_in_rows(layer: Any, x: Activations) -> bool:
    """Whether some of a layer's outputs are worth a matmul of their own, for SwiGLU to run inside it."""
    if type(layer) is not Linear:
        return is_splittable(layer, x)
    is_coded = isinstance(x, Quantized) and not FORMATS[layer.format].block and is_direct(layer, x)
    return is_coded and runs_hopper_kernels(x.device)


def project_beside(
    down: Any, x: Activations, width: int, attend: Callable[..., Any], up: Callable[..., Any], kind: str,
    **residual: Any,
) -> Tensor:  # fmt: skip
    """`down(cat([attend(), up(activation=kind)], -1))` in the fewest passes, and then the residual of `linear`.

    Both read x and take the keywords of a store. The attention is `width` wide.
    """
    if (store := _joint_store(down, x, width)) is not None:
        joint = _empty((*x.shape[:-1], down.in_features), x, store.get("quantize"))
        first, second = _runs(joint, len(x.shape) - 1, [width, down.in_features - width])
        attend(**store, out=first)
        up(activation=kind, **store, out=second)
        return project(down, joint, **residual)
    if is_splittable(down, attended := attend()):
        return epilogue(_project_pair(down, attended, up(activation=kind)), **residual)
    hidden, rest = (up(activation=kind), None) if kind == "swiglu" else (up(), kind)  # SwiGLU halves what is read
    return project(down, activation(hidden, kind=rest, prefix=attended, **feeding(x.dtype, down)), **residual)


def _project_pair(layer: Any, first: Tensor, second: Tensor) -> Tensor:
    """`layer(cat([first, second], -1))` for a splittable layer, as two matmuls and no copy."""
    left, right = layer.weight.split([first.shape[-1], second.shape[-1]], 1)
    out = F.linear(first.flatten(0, -2), left, layer.bias).addmm_(second.flatten(0, -2), right.T)
    return out.unflatten(0, first.shape[:-1])


def _joint_store(layer: Any, x: Activations, width: int) -> dict[str, Any] | None:
    """How to write a layer's input in two runs of columns. None if that saves no pass, as with a scale for each row."""
    tokens, block = math.prod(x.shape[:-1]), STORES[COARSE].block
    if not _is_tiled(x, tokens) or not is_direct(layer, x) or width % block or layer.in_features % block:
        return None
    return feeding_in_tiles(x, tokens, layer) or (None if feeding(x.dtype, layer) else {})


def _empty(shape: tuple[int, ...], like: Activations, format: str | None) -> Any:
    if format is None:
        return torch.empty(shape, dtype=like.dtype, device=like.device)
    return Quantized.empty(format_of(format), shape, like.dtype, like.device)


def _runs(whole: Any, axis: int, lengths: Sequence[int]) -> list[Any]:
    """Unlike the views that `split` gives, these may be written."""
    parts, start = [], 0
    for length in lengths:
        parts.append(whole.narrow(axis, start, length))
        start += length
    return parts


def split_streams(joint: Any, streams: Sequence[Activations]) -> list[Any]:
    """Views of a joint sequence, as long as `streams` are."""
    return _runs(joint, 1, [x.shape[1] for x in streams])


def joint_sequence(streams: Sequence[Activations], width: int, format: str | None = None) -> tuple[Any, list[Any]]:
    """An empty sequence with room for all streams, and each one's part of it."""
    joint = _empty((streams[0].shape[0], sum([x.shape[1] for x in streams]), width), streams[0], format)
    return joint, split_streams(joint, streams)
