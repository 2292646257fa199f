"""Loading a checkpoint into a model, one module at a time."""

import inspect
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from interfuse.checkpoints import names
from interfuse.checkpoints.files import Checkpoint, CheckpointError
from interfuse.checkpoints.layers import Layer, expect
from interfuse.checkpoints.producers import PRODUCERS, Reader
from interfuse.nn import Linear
from interfuse.nn.offloading import is_group_offloaded
from interfuse.ops.checks import FLOATS, check_choice

_CASTABLE = (*FLOATS, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2)
_HARMLESS = ("k_scale", "v_scale", "output_scale", "input_scale", "scaled_fp8", "inv_freq")  # beside weights, unused


def load_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    producer: str | None = None,
    *,
    device: torch.device | str | None = None,
    qkv_layout: str | None = None,
    layer: int | None = None,
    progress: bool = True,
) -> None:
    """Load plain or quantized safetensors into a model, whose quantized layers become `interfuse.nn.Linear`.

    The whole checkpoint is checked first; if it is refused, the model is as it was. Tensors take the model's dtypes.

    Args:
        model: it may be on the meta device.
        path: a file, an index of shards, or a folder with one of these.
        producer: "comfyui", "modelopt", "compressed-tensors", "deepseek" or "minimax", where a file does not say.
        device: for the loaded tensors. By default each goes where the model's was, or to the CPU from meta.
        qkv_layout: "stacked" or "interleaved", for a MiniMax H3 file whose producer does not settle it.
        layer: the model is one block, such as a `DiTBlock`, and takes this one of the file's `transformer_blocks`.
    """
    from rich.console import Console
    from rich.progress import track

    if not isinstance(model, nn.Module) or isinstance(model, nn.Linear):
        raise TypeError(f"model must be a torch.nn.Module that holds its layers, got {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    check_choice("producer", producer, (*PRODUCERS, None))
    check_choice("qkv_layout", qkv_layout, (*names.QKV_LAYOUTS.values(), None))
    target = None if device is None else torch.empty(0, device=device).device
    file = Checkpoint(Path(path).expanduser())
    prefix = names.prefix_of(file)
    reader = Reader(file, prefix, producer)
    source_of = names.sources(model, file, prefix, qkv_layout or names.QKV_LAYOUTS.get(reader.producer or ""), layer)
    # Names, not modules: each old layer must be freed as it is replaced.
    holders = [name for name, m in model.named_modules(remove_duplicate=False) if m._parameters or m._buffers]

    with torch.device("cpu"):
        loader = _Loader(model, reader, source_of, target)
        for name in holders:
            loader.load(name)
        linears = {source_of(name).name for name in holders if isinstance(model.get_submodule(name), nn.Linear)}
        _check_unused(file, {source_of(name).name for name in holders} - {""}, linears, whole=layer is None)
        file.dry = False
        loader.shared.clear()
        for name in track(holders, "Loading", console=Console(stderr=True), transient=True, disable=not progress):
            loader.load(name)


def _check_unused(file: Checkpoint, modules: set[str], linears: set[str], whole: bool) -> None:
    """What lies anywhere under a linear layer, such as a rotation or a LoRA, is part of it."""
    unused = sorted(key for key in file.unused if key.rpartition(".")[2] not in _HARMLESS)
    for key in unused:
        if key.rpartition(".")[0] in modules or linears.intersection(accumulate(key.split("."), "{}.{}".format)):
            raise CheckpointError(f"{key} is not supported, and its layer would be wrong without it")
    if unused and whole:
        warnings.warn(
            f"the model has no place for {len(unused)} of the file's tensors, such as {unused[0]}", stacklevel=3
        )


@dataclass
class _Loader:
    """While the file is dry, it does everything but change the model."""

    model: nn.Module
    reader: Reader
    source_of: Callable[[str], names.Source]
    device: torch.device | None
    shared: dict[str, Tensor] = field(default_factory=dict)  # tied weights that have been loaded

    def __post_init__(self) -> None:
        by_identity: dict[int, list[str]] = {}
        for key, weight in self.model.named_parameters(remove_duplicate=False):
            by_identity.setdefault(id(weight), []).append(key)
        self.ties = {key: keys for keys in by_identity.values() if len(keys) > 1 for key in keys}

    def load(self, name: str) -> None:
        module = self.model.get_submodule(name)
        if hasattr(module, "_hf_hook") or is_group_offloaded(module):
            raise CheckpointError(f"{name or 'the model'} is offloaded; load the checkpoint first")
        if type(module) in (nn.Linear, Linear) and self._load_linear(name, module):
            return
        for key, old in [*module._parameters.items(), *module._buffers.items()]:
            if old is not None:
                new = self._tensor(name, module, key, old)
                if not self.reader.file.dry:
                    setattr(module, key, new)

    def _place(self, tensor: Tensor, old: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A copy, so that nothing stays mapped to a file that may change."""
        if self.reader.file.dry:
            return tensor
        device = self.device or ("cpu" if old.is_meta else old.device)
        return tensor.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _stored_key(self, name: str) -> tuple[str, names.Source]:
        module, _, key = name.rpartition(".")
        source = self.source_of(module)
        return f"{source.name}.{key}".lstrip("."), source

    def _tensor(self, name: str, module: nn.Module, key: str, old: Tensor) -> Tensor:
        file, full = self.reader.file, f"{name}.{key}".lstrip(".")
        # A tied weight is stored under any one of its names.
        stored_as = next((n for n in self.ties.get(full, ()) if self._stored_key(n)[0] in file), full)
        for alias in self.ties.get(full, ()):
            file.unused.discard(self._stored_key(alias)[0])
        if stored_as in self.shared:
            return self.shared[stored_as]
        stored_key, source = self._stored_key(stored_as)
        if key in module._non_persistent_buffers_set and (stored_key not in file or not old.is_meta):
            file.unused.discard(stored_key)
            return self._place(self._computed(full, module, key) if old.is_meta else old, old)

        shape = (old.shape[0] * source.share, *old.shape[1:]) if old.dim() else ()
        stored = expect(stored_key, file[stored_key], _CASTABLE if old.is_floating_point() else (old.dtype,), shape)
        stays_wide = stored.dtype == torch.float32 and set(full.split(".")) & set(
            getattr(self.model, "_keep_in_fp32_modules", None) or ()
        )
        new = self._place(source.pick(stored), old, torch.float32 if stays_wide else old.dtype)
        new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        if full in self.ties:
            self.shared[stored_as] = new
        return new

    def _computed(self, full: str, module: nn.Module, key: str) -> Tensor:
        """A buffer that files leave out, such as RoPE's frequencies, from a new module with the same settings."""
        settings: dict[str, Any] = {}
        for name in inspect.signature(type(module)).parameters:
            owner = module if hasattr(module, name) else getattr(self.model, "config", None)
            if module._parameters or module._modules or (name != "device" and not hasattr(owner, name)):
                raise CheckpointError(
                    f"{full} is not in the file; build the model with accelerate.init_empty_weights()"
                )
            if name != "device":
                settings[name] = getattr(owner, name)
        return getattr(type(module)(**settings), key)

    def _load_linear(self, name: str, module: Any) -> bool:
        """Returns False if the layer is plain in both the model and the file."""
        source, shape = self.source_of(name), (module.out_features, module.in_features)
        tied = f"{name}.weight" in self.ties and f"{source.name}.weight" not in self.reader.file
        layer = None if tied else self.reader.read(source.name, (shape[0] * source.share, shape[1]))
        quantized = isinstance(module, Linear)
        if layer is None and not quantized:
            return False
        old, dtype = (module.codes, module.compute_dtype) if quantized else (module.weight, module.weight.dtype)
        bias = None if module.bias is None else self._tensor(name, module, "bias", module.bias)
        if layer is None:
            new: Any = nn.Linear(shape[1], shape[0], bias=False, device="meta", dtype=dtype)
            weight = self._tensor(
                name, new, "weight", nn.Parameter(old.new_empty((), dtype=dtype).expand(shape), False)
            )
            new.weight, new.bias = weight, bias
        else:
            new = self._quantized(layer.with_rows(source.pick), shape, dtype, bias, old)
        if not self.reader.file.dry:
            self.model.set_submodule(name, new.train(module.training))
        return True

    def _quantized(self, layer: Layer, shape: Any, dtype: torch.dtype, bias: Tensor | None, old: Tensor) -> Linear:
        weight = layer.weight(shape, dtype)
        weight.codes = self._place(weight.codes, old)
        weight.scales, weight.tensor_scale, input_scale = (
            t if t is None else self._place(t, old) for t in (weight.scales, weight.tensor_scale, layer.input_scale)
        )
        return Linear(weight, bias, input_scale, layer.weight_only)
