"""Each producer's files, damaged at random. One is refused with the model as it was, or gives a model that runs."""

import json
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from drawing import Draw, for_many_seeds
from hypothesis import note
from safetensors.torch import save
from test_checkpoints import E4M3, comfy_tensors, marking

import interfuse as fuse
from interfuse.formats import FORMATS
from interfuse.formats.swizzle import unswizzle

pytestmark = pytest.mark.filterwarnings("ignore:the model has no place")

ROWS, DEPTH = 24, 256
JUNK = (None, True, 0, -1, 2**70, 0.5, float("nan"), "", "false", "\0", "a" * 300, "nvfp4", [], [[]], {}, {"": {}})
STORED_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int32, torch.int64, torch.complex64, torch.float64),
    *(torch.float32, torch.bfloat16, E4M3, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2),
)
KEYS = (
    *("weight", "weight_packed", "codes", "scales", "weight_scale", "weight_scale_2", "weight_scale_inv"),
    *("scale_weight", "input_scale", "input_global_scale", "weight_zero_point", "comfy_quant", "_extra_state"),
)


@dataclass
class Stored:
    """A layer's tensors, and the JSON that goes into tensors, into the header and into files beside it."""

    tensors: dict
    markings: dict = field(default_factory=dict)
    header: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)


def comfyui(weight, draw):
    tensors = comfy_tensors(fuse.quantize(weight, draw.one_of("nvfp4", "fp8_tensor", "int8_convrot")))
    said = json.loads(bytes(tensors.pop("comfy_quant").tolist()))
    if draw.coin():
        return Stored(tensors | {"input_scale": torch.ones(())}, {"comfy_quant": said})
    return Stored(tensors, header={"_quantization_metadata": {"layers": {"layer": said}}, "producer": "comfyui"})


def modelopt(weight, draw):
    t = fuse.quantize(weight, "nvfp4")
    scales = draw.one_of(t.scales, unswizzle(t.scales)[:ROWS]).view(E4M3)
    config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    tensors = {"weight": t.codes, "weight_scale": scales, "weight_scale_2": t.tensor_scale}
    return Stored(tensors, files={"hf_quant_config.json": config})


def compressed_tensors(weight, draw):
    t = fuse.quantize(weight, draw.one_of("nvfp4", "mxfp8", "int8"))
    tensors = {"weight": t.codes, "weight_scale": t.scales, "weight_zero_point": torch.zeros(ROWS, 1).char()}
    if t.format == "mxfp8":
        tensors = {"weight": t.codes.view(E4M3), "weight_scale": unswizzle(t.scales)[:ROWS]}
    elif t.format == "nvfp4":
        tensors = {"weight_packed": t.codes, "weight_scale": unswizzle(t.scales)[:ROWS].view(E4M3)}
        tensors |= {"weight_global_scale": 1 / t.tensor_scale, "input_global_scale": torch.ones(1)}
    return Stored(tensors, files={"config.json": {"quantization_config": {"quant_method": "compressed-tensors"}}})


def deepseek(weight, draw):
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    tensors = {"weight": (weight * 64).to(E4M3), "weight_scale_inv": torch.full((1, 2), 1 / 64)}
    return Stored(tensors, files={"config.json": config})


def ours(weight, draw):
    t = fuse.quantize(weight, draw.one_of(*FORMATS))
    tensors = {key: getattr(t, key) for key in ("codes", "scales", "tensor_scale") if getattr(t, key) is not None}
    return Stored(tensors, {"_extra_state": {"format": t.format, "weight_only": False}}, {"interfuse": {"version": 1}})


def plain(weight, draw):
    return Stored({"weight": weight})


def write(stored, folder):
    """As two shards. The layer that is loaded first is never damaged."""
    tensors = stored.tensors | {key: marking(**said) for key, said in stored.markings.items()}
    header = {key: said if isinstance(said, str) else json.dumps(said) for key, said in stored.header.items()}
    shard = {f"layer.{key}": t.clone(memory_format=torch.contiguous_format) for key, t in tensors.items()}
    (folder / "1.safetensors").write_bytes(save({"first.weight": torch.zeros(2, 2)}))
    (folder / "2.safetensors").write_bytes(save(shard, header or None))
    for name, content in stored.files.items():
        (folder / name).write_text(json.dumps(content))


def damage_a_tensor(stored, draw):
    key = draw.one_of(*stored.tensors)
    old, dtype = stored.tensors.pop(key), draw.one_of(*STORED_DTYPES)
    shape = draw.one_of(old.shape, old.shape, old.shape[::-1], (), (0,), (0, 2**40), (old.numel(),), (*old.shape, 1))
    zeros = torch.zeros(torch.Size(shape).numel() * 8, dtype=torch.uint8)
    retyped, reshaped = (zeros.view(t)[: len(zeros) // 8].view(shape) for t in (dtype, old.dtype))
    other = draw.one_of(*KEYS)
    retyped = retyped.view(-1) if dtype == torch.float4_e2m1fn_x2 else retyped  # a pair cannot be stored as a scalar
    stored.tensors |= draw.one_of(
        {}, {key: retyped}, {key: reshaped}, {other: old}, {key: old, other: retyped}, {key: old, other: old}
    )


def damage_a_scale(stored, draw):
    """A code cannot be told from a damaged one, but a scale that is not a finite number can."""
    if keys := [key for key in stored.tensors if "scale" in key]:
        key = draw.one_of(*keys)
        scales = stored.tensors[key] = stored.tensors[key].contiguous()
        if scales.itemsize == 1:
            scales.view(torch.uint8).view(-1)[0] = 0xFF
        else:
            scales.view(-1)[0] = draw.one_of(torch.nan, torch.inf, 1e-45 if "global" in key else -1.0)


def damage_some_json(stored, draw):
    parent = draw.one_of(*(part for part in (stored.markings, stored.header, stored.files) if part))
    key = draw.one_of(*parent)
    while parent[key] and isinstance(parent[key], dict) and (parent is stored.markings or draw.number(0, 3)):
        parent, key = parent[key], draw.one_of(*parent[key])
    parent[key] = draw.one_of(*JUNK)


def damage_some_bytes(path, draw):
    """Of a header or a JSON file."""
    content = bytearray(path.read_bytes())
    reach = 8 + int.from_bytes(content[:8], "little") if path.suffix == ".safetensors" else len(content)
    place = draw.number(0, reach - 1)
    byte = bytes([draw.one_of(draw.number(0, 255), *b'09"{[,-')])
    start, end = content[:place], content[place:]
    path.write_bytes(draw.one_of(start, content[:-1], start + byte + end[1:], start + byte + end, start + end[1:]))


@pytest.mark.parametrize("producer", [comfyui, modelopt, compressed_tensors, deepseek, ours, plain])
@for_many_seeds()
def test_a_damaged_file(producer, seed):
    draw = Draw(seed)
    weight = torch.randn(ROWS, DEPTH)
    stored = producer(weight, draw)
    shards = {"first.weight": "1.safetensors"} | {f"layer.{key}": "2.safetensors" for key in stored.tensors}
    stored.files["model.safetensors.index.json"] = {"weight_map": shards}
    damage = draw.one_of(damage_a_tensor, damage_a_tensor, damage_a_scale, damage_some_json, None)
    if damage:
        damage(stored, draw)
    note(f"{ {key: (t.dtype, t.shape) for key, t in stored.tensors.items()} }, {stored.markings}, {stored.header}")

    layers = {"first": torch.nn.Linear(2, 2, False), "layer": torch.nn.Linear(DEPTH, ROWS, False)}
    model = torch.nn.ModuleDict(layers).requires_grad_(False)
    before = [(held, held.clone()) for held in model.parameters()]
    with tempfile.TemporaryDirectory() as folder:
        write(stored, Path(folder))
        if not damage:
            damage_some_bytes(Path(folder, draw.one_of("2.safetensors", "2.safetensors", *stored.files)), draw)
        try:
            fuse.load_checkpoint(model, folder, progress=False)
        except fuse.CheckpointError as error:
            assert len(str(error)) < 400 and re.search(r"layer|first|\.json|\.safetensors|header|_metadata", str(error))
            assert dict(model) == layers
            for now, (held, copy) in zip(model.parameters(), before, strict=True):
                assert now is held and torch.equal(now, copy)
            return
    assert damage is not damage_a_scale or producer is plain
    values = model.layer(torch.eye(DEPTH)).T
    assert values.shape == weight.shape and values.isfinite().all() and all(t.isfinite().all() for t in model.buffers())
