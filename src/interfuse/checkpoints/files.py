"""One safetensors file or a set of shards, with the configuration that lies beside them."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

_LARGE = (".weight", ".weight_packed", ".codes")
_LFS_POINTER = b"version https://git-lfs"


class CheckpointError(ValueError):
    """A checkpoint cannot be read, or does not fit the model."""


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{what} must hold a JSON object, got {type(parsed).__name__}")
    return parsed


def section(parent: dict[str, Any], key: str, what: str) -> dict[str, Any]:
    """An object within parsed JSON; empty if there is none."""
    child = {} if parent.get(key) is None else parent[key]
    if not isinstance(child, dict):
        raise CheckpointError(f"{key!r} in {what} must be a JSON object, got {type(child).__name__}")
    return child


def flag(parent: dict[str, Any], key: str, what: str) -> bool:
    """False if there is none. Python would take "false" for true."""
    if parent.get(key) not in (None, False, True):
        raise CheckpointError(f"{key!r} in {what} must be true or false, got {parent[key]!r:.60}")
    return bool(parent.get(key))


def _open(shard: Path) -> Any:
    with shard.open("rb") as file:  # whose errors name the cause; safetensors calls each one a missing file
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(f"{shard.name} is a Git LFS pointer, not the weights; fetch them with `git lfs pull`")
    try:
        return safe_open(shard, "pt")
    except SafetensorError as error:
        raise CheckpointError(f"{shard.name} is truncated, or is not a safetensors file ({error!s:.200})") from None


def _shards(path: Path) -> list[Path]:
    if path.is_dir():
        found = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            listed = ", ".join(file.name for file in found[:4]) or "none"
            raise CheckpointError(
                f"{path} must hold one safetensors file or one index, found {listed}; name the one to load"
            )
        path = found[0]
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    if path.suffix in (".bin", ".pt", ".pth", ".ckpt", ".gguf"):
        raise CheckpointError(
            f"{path.name} is a {'GGUF file' if path.suffix == '.gguf' else 'pickle'}; only safetensors are read"
        )
    if path.suffix != ".json":
        return [path]
    names = sorted(set(map(str, section(parse_json(path.read_bytes(), path.name), "weight_map", path.name).values())))
    if not names:
        raise CheckpointError(f"{path.name} is not an index of shards: it has no weight_map")
    for name in names:
        if Path(name).name != name or not os.path.isfile(path.parent / name):  # Path's raises on a long name
            raise CheckpointError(f"{path.name} names the shard {name!r:.120}, which is not in its folder")
    return [path.parent / name for name in names]


class Checkpoint:
    """Tensors are read when they are asked for. While `dry` is set, the large ones come as shapes and dtypes only."""

    def __init__(self, path: Path) -> None:
        self.files: dict[str, Any] = {}  # by the key of each tensor
        self.metadata: dict[str, str] = {}
        self.dry = True
        shards = _shards(path)
        for shard in shards:
            file = _open(shard)
            keys = file.keys()
            if repeated := self.files.keys() & keys:
                raise CheckpointError(f"{min(repeated)} is in more than one shard, among them {shard.name}")
            self.files |= dict.fromkeys(keys, file)
            self.metadata |= file.metadata() or {}
        self.unused = set(self.files)
        self.config = _quantization_config(shards[0].parent)

    def __contains__(self, key: str) -> bool:
        return key in self.files

    def read(self, key: str) -> Tensor:
        """Always the values."""
        if key not in self.files:
            raise CheckpointError(f"{key} is missing")
        self.unused.discard(key)
        try:
            return self.files[key].get_tensor(key)
        except (SafetensorError, RuntimeError) as error:
            raise CheckpointError(f"{key} cannot be read ({error})") from None

    def __getitem__(self, key: str) -> Tensor:
        tensor = self.read(key)  # which maps the file, and touches none of it yet
        return torch.empty_like(tensor, device="meta") if self.dry and key.endswith(_LARGE) else tensor


def _quantization_config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = {}
    if (folder / "hf_quant_config.json").is_file():
        config = {"quant_method": "modelopt"}
    if (file := folder / "config.json").is_file():
        config |= section(parse_json(file.read_bytes(), file.name), "quantization_config", file.name)
    return config
