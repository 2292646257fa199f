"""Checkpoints in each producer's layout, ours, and broken ones."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import interfuse as fuse
from interfuse.adapters.samples import HEADS, build, predict
from interfuse.formats import FORMATS
from interfuse.formats.swizzle import unswizzle

GOLDEN = sorted(Path(folder).glob("*.safetensors")) if (folder := os.environ.get("INTERFUSE_GOLDEN")) else []
E4M3 = torch.float8_e4m3fn
pytestmark = pytest.mark.filterwarnings("ignore:the model has no place")


def holder(rows, depth, bias=False):
    return torch.nn.ModuleDict({"layer": torch.nn.Linear(depth, rows, bias, device="meta")})


def marking(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def listing(**fields):
    return {"_quantization_metadata": json.dumps({"layers": {"layer": fields}})}


def write(path, tensors, metadata=None, prefix="layer."):
    save_file({prefix + key: t.contiguous() for key, t in tensors.items()}, path, metadata)
    return path


def loaded(path, shape, **options):
    model = holder(*shape)
    fuse.load_checkpoint(model, path, **options)
    return model.layer


def comfy_tensors(t):
    """A weight of ours as ComfyUI stores it."""
    if t.format == "nvfp4":
        tensors = {
            "weight": t.codes << 4 | t.codes >> 4,
            "weight_scale": t.scales.view(E4M3),
            "weight_scale_2": t.tensor_scale,
        }
        return tensors | {"comfy_quant": marking(format="nvfp4")}
    if t.format == "fp8_tensor":
        return {
            "weight": t.codes.view(E4M3),
            "weight_scale": t.tensor_scale,
            "comfy_quant": marking(format="float8_e4m3fn"),
        }
    options = {"convrot": True, "convrot_groupsize": FORMATS[t.format].rotation}
    return {
        "weight": t.codes,
        "weight_scale": t.scales,
        "comfy_quant": marking(format="int8_tensorwise", params=options),
    }


@pytest.mark.skipif(not GOLDEN, reason="needs the folder of other tools' files")
@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_other_tools_files_decode_to_their_own_values(path):
    expected = load_file(path)["ref.dequant"]
    if path.stem.startswith("torchao"):
        with pytest.raises(fuse.CheckpointError, match="layer was quantized by torchao"):
            loaded(path, expected.shape)
    else:
        with fuse.use_backend("reference"):  # which sums a rotation in the order that they do
            assert torch.equal(loaded(path, expected.shape).weight.dequantize(expected.dtype), expected)


def test_nvfp4_that_could_be_either_producers_is_refused_until_told(tmp_path):
    t = fuse.quantize(torch.randn(128, 64), "nvfp4")  # the scales have this shape swizzled or not
    comfy = {key: value for key, value in comfy_tensors(t).items() if key != "comfy_quant"}
    files = {
        ("comfyui", 0): (comfy, listing(format="nvfp4")),
        ("modelopt", 0): (comfy | {"weight": t.codes}, listing(format="nvfp4")),
        ("modelopt", 1): (comfy | {"weight": t.codes, "weight_scale": unswizzle(t.scales).view(E4M3)}, None),
    }
    for (producer, _), (tensors, metadata) in files.items():
        path = write(tmp_path / "model.safetensors", tensors, metadata)
        with pytest.raises(fuse.CheckpointError, match="pass producer='comfyui' or producer='modelopt'"):
            loaded(path, t.shape)
        assert torch.equal(loaded(path, t.shape, producer=producer).weight.dequantize(), t.dequantize())
    (tmp_path / "hf_quant_config.json").write_text("{}")
    assert torch.equal(loaded(tmp_path, t.shape).weight.dequantize(), t.dequantize())


def test_comfyui_puts_the_high_half_first_and_pads(tmp_path):
    scales = torch.full((128, 4), 0x38, dtype=torch.uint8)
    tensors = {
        "weight": torch.full((16, 16), 0x27, dtype=torch.uint8),
        "weight_scale": scales,
        "weight_scale_2": torch.ones(()),
    }
    path = write(tmp_path / "a.safetensors", tensors | {"comfy_quant": marking(format="nvfp4")})
    assert loaded(path, (5, 24)).weight.dequantize().tolist() == [[1, 6] * 12] * 5


def test_compressed_tensors_nvfp4_divides_by_its_scales(tmp_path):
    tensors = {"weight_packed": torch.full((2, 8), 0x27, dtype=torch.uint8), "weight_scale": torch.ones(2, 1).to(E4M3)}
    tensors |= {"weight_global_scale": torch.tensor([4.0]), "input_global_scale": torch.tensor([8.0])}
    layer = loaded(write(tmp_path / "a.safetensors", tensors), (2, 16))
    assert layer.weight.dequantize().tolist() == [[1.5, 0.25] * 8] * 2 and layer.input_scale == 0.125


def test_comfyuis_older_marking_its_prefix_and_its_plain_cast(tmp_path):
    weight, prefix = torch.full((4, 8), 2.0).to(E4M3), "model.diffusion_model."
    tensors = {"layer.weight": weight, "layer.scale_weight": torch.tensor(3.0), "scaled_fp8": torch.zeros(2).to(E4M3)}
    layer = loaded(write(tmp_path / "a.safetensors", tensors, prefix=prefix), (4, 8))
    assert (layer.weight.dequantize() == 6).all() and layer.weight_only
    assert (loaded(write(tmp_path / "b.safetensors", {"weight": weight}), (4, 8)).weight.dequantize() == 2).all()


def empty_twin(model):
    with torch.device("meta"):
        return (
            type(model).from_config(model.config) if hasattr(model, "from_config") else type(model)(model.config)
        ).eval()


@pytest.mark.parametrize("name", ["flux", "minimax_h3", "llama"])
@pytest.mark.parametrize("format", [None, "fp8", "fp8_block", "int8_convrot", "mxfp8", "nvfp4"])
@torch.no_grad()
def test_ours_round_trip_into_a_meta_model(name, format, tmp_path):
    (model, inputs), path = build(name), tmp_path / "model.safetensors"
    fuse.accelerate(model, quantize=format)
    fuse.save_checkpoint(model, path)
    twin = empty_twin(model)
    fuse.load_checkpoint(twin, path)
    fuse.accelerate(twin)
    assert list(tmp_path.iterdir()) == [path] and torch.equal(predict(twin, inputs), predict(model, inputs))


def test_format_version_1_keeps_loading(tmp_path):
    tensors = {"codes": torch.tensor([[1, -128]], dtype=torch.int8), "scales": torch.tensor([[0.5]])}
    tensors["_extra_state"] = marking(format="int8", weight_only=True)
    layer = loaded(write(tmp_path / "a.safetensors", tensors, {"interfuse": '{"version": 1}'}), (1, 2))
    assert layer.weight.dequantize().tolist() == [[0.5, -64]] and layer.weight_only


@pytest.mark.parametrize("name", ["flux", "minimax_h3", "llama"])
@pytest.mark.parametrize("format", ["int8_convrot", "nvfp4"])
@torch.no_grad()
def test_a_quantized_model_from_save_pretrained_loads(name, format, tmp_path):
    model, inputs = build(name)
    fuse.accelerate(model, quantize=format)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    with pytest.raises((ValueError, RuntimeError), match=r"mismatch|expected shape"):  # and never makes up the weights
        type(model).from_pretrained(tmp_path)
    twin = empty_twin(model)
    fuse.load_checkpoint(twin, tmp_path)
    fuse.accelerate(twin)
    torch.testing.assert_close(predict(twin, inputs), predict(model, inputs), rtol=0, atol=2e-5)


def test_a_state_dict_loads_only_into_its_own_format():
    def layer(format):
        return torch.nn.Sequential(fuse.nn.Linear.from_linear(torch.nn.Linear(256, 8), format))

    source, same, other = layer("int8"), layer("int8"), layer("int8_convrot")
    before = other[0].weight.dequantize()
    with pytest.raises(ValueError, match="int8 in the state dict and int8_convrot in the model"):
        other.load_state_dict(source.state_dict())
    assert torch.equal(other[0].weight.dequantize(), before)
    same.load_state_dict({key: tensor.float() for key, tensor in source.state_dict().items()})
    assert torch.equal(same[0].weight.dequantize(), source[0].weight.dequantize())


def test_torch_compiles_wrappers_do_not_rename_tensors(tmp_path):
    layer, path = fuse.nn.Linear.from_linear(torch.nn.Linear(8, 4, False), "int8"), tmp_path / "a.safetensors"
    expected, twin = layer.weight.dequantize(), holder(4, 8)
    fuse.save_checkpoint(torch.compile(torch.nn.ModuleDict({"layer": torch.compile(layer)})), path)
    fuse.load_checkpoint(torch.compile(twin), path)
    assert torch.equal(twin.layer.weight.dequantize(), expected)
    save_file(torch.compile(twin).state_dict(), path)
    assert torch.equal(loaded(path, (4, 8)).weight.dequantize(), expected)


def test_a_long_name_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model, path = torch.nn.ModuleDict({"layer": torch.nn.Linear(8, 4, False)}), f"~/{'a' * 240}.safetensors"
    fuse.save_checkpoint(model, path)
    assert torch.equal(loaded(path, (4, 8)).weight, model.layer.weight)


@torch.no_grad()
def test_shards_tied_weights_and_plain_weights_into_a_quantized_model(tmp_path):
    model, inputs = build("llama")
    model.config.tie_word_embeddings = True
    model.tie_weights()
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    twin = empty_twin(model)
    for _ in range(2):
        fuse.load_checkpoint(twin, tmp_path)
        assert twin.lm_head.weight is twin.model.embed_tokens.weight
        torch.testing.assert_close(predict(twin, inputs), predict(model, inputs), rtol=0, atol=2e-5)
        fuse.accelerate(twin, quantize="fp8")
    next(tmp_path.glob("*-00002-*")).unlink()
    with pytest.raises(fuse.CheckpointError, match=r"00002.*which is not in its folder"):
        fuse.load_checkpoint(twin, tmp_path)


def original_h3(model, interleaved=False):
    """The state under its original names and row orders."""
    renames = {
        "transformer_blocks": "blocks", "refiner_blocks": "blocks", "norm_q": "q_norm", "norm_k": "k_norm",
        "to_out.0": "out_proj", "ff.net.0.proj": "mlp.fc1", "ff.net.2": "mlp.fc2", "norm_out.norm": "final_layer.norm",
        "norm_out.linear": "final_layer.adaln_proj.linear", "context_embedder": "condition_proj",
    }  # fmt: skip
    heads = {"proj_in": "video_patch_proj", "audio_proj_in": "audio_patch_proj", "proj_out": "final_layer.video_out"}
    heads["audio_proj_out"] = "final_layer.audio_out"
    state, original = model.state_dict(), {}
    for key, tensor in state.items():
        if ".to_q." in key:
            parts = [state[key.replace("to_q", part)].unflatten(0, (HEADS, -1)) for part in ("to_q", "to_k", "to_v")]
            key, tensor = key.replace("to_q", "qkv_proj"), torch.stack(parts, int(interleaved)).flatten(0, 2)
        first, dot, rest = key.partition(".")
        key = heads.get(first, first) + dot + rest.replace("linear_1", "proj_in").replace("linear_2", "proj_out")
        for ours, theirs in renames.items():
            key = key.replace(ours, theirs)
        original[key] = torch.cat(tensor.chunk(2)[::-1]) if "fc1" in key else tensor
    return {key: tensor for key, tensor in original.items() if ".to_k." not in key and ".to_v." not in key}


@pytest.mark.parametrize("producer", ["comfyui", "minimax"])
@torch.no_grad()
def test_h3_with_its_original_names(producer, tmp_path):
    model, inputs = build("minimax_h3")
    path, twin = (
        write(tmp_path / "a.safetensors", original_h3(model, producer == "minimax"), prefix=""),
        empty_twin(model),
    )
    with pytest.raises(fuse.CheckpointError, match="stacked or interleaved"):
        fuse.load_checkpoint(twin, path)
    fuse.load_checkpoint(twin, path, producer)
    assert torch.equal(predict(twin, inputs), predict(model, inputs))


@torch.no_grad()
def test_h3_with_a_format_per_layer(tmp_path):
    from diffusers.loaders.single_file_utils import convert_minimax_h3_transformer_checkpoint_to_diffusers as convert

    model, inputs = build("minimax_h3")
    expanded, stored = original_h3(model), original_h3(model)
    formats = {"qkv_proj": "nvfp4", "fc1": "int8_convrot16", "fc2": "fp8_tensor"}
    for key, weight in list(expanded.items()):
        if key.startswith("blocks") and (format := formats.get(key.split(".")[-2])):
            t = fuse.quantize(weight, format)
            expanded[key] = t.dequantize()
            stored |= {key.replace("weight", part): tensor for part, tensor in comfy_tensors(t).items()}
    model.load_state_dict(convert(expanded, model.config))
    twin = empty_twin(model)
    fuse.load_checkpoint(twin, write(tmp_path / "a.safetensors", stored, prefix=""))
    assert twin.transformer_blocks[1].attn.to_k.format == "nvfp4"
    torch.testing.assert_close(predict(twin, inputs), predict(model, inputs), rtol=0, atol=2e-5)


FP8, ONE = torch.full((4, 16), 448.0).to(E4M3), torch.ones(())
BROKEN = {
    "layer.weight is missing": ({"other": ONE}, None),
    "layer.weight_scale is missing": ({"weight": FP8}, None),
    "weight_scale is missing": ({"weight": FP8.view(torch.int8)}, None),
    "weight_scale_2 is missing": ({"weight": torch.ones(4, 8).byte(), "weight_scale": torch.ones(4, 1).to(E4M3)}, None),
    r"must have shape \(4, 16\) to fit the model, got \(16, 4\)": ({"weight": torch.ones(16, 4)}, None),
    "no scale per tensor, row, or block": ({"weight": FP8, "weight_scale": torch.ones(4, 2)}, None),
    "negative or not finite": ({"weight": FP8, "weight_scale": ONE * torch.nan}, None),
    "'awq_w4a16', which is not supported": ({"weight": FP8.view(torch.uint8)}, listing(format="awq_w4a16")),
    "float8_e5m2, which is not supported": ({"weight": FP8.view(torch.float8_e5m2), "weight_scale": ONE}, None),
    "comfy_quant is not valid JSON": ({"weight": FP8, "comfy_quant": marking()[:1]}, None),
    "ConvRot in groups of 256": ({"weight": FP8.view(torch.int8), "weight_scale": ONE}, listing(convrot=True)),
    "pre_quant_scale is not supported": ({"weight": FP8, "weight_scale": ONE, "pre_quant_scale": torch.ones(16)}, None),
    "zero points": ({"weight": FP8.view(torch.int8), "weight_scale": ONE, "weight_zero_point": torch.ones(1)}, None),
    "layer.bias is not supported": ({"weight": torch.ones(4, 16), "bias": torch.ones(4)}, None),
    "layer.rotation.weight is not supported": ({"weight": torch.ones(4, 16), "rotation.weight": torch.eye(16)}, None),
    "must be true or false": ({"weight": FP8.view(torch.int8), "weight_scale": ONE}, listing(convrot="false")),
    "format version 2": ({"weight": FP8}, {"interfuse": '{"version": 2}'}),
    "must be a JSON object": ({"weight": FP8}, {"_quantization_metadata": '{"layers": {"layer": 1}}'}),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_refused_file_leaves_the_model_as_it_was(message, tmp_path):
    tensors, metadata = BROKEN[message]
    tensors = {f"layer.{key}": t for key, t in tensors.items()} | {"first.weight": torch.zeros(2, 2)}
    model = torch.nn.ModuleDict({"first": torch.nn.Linear(2, 2, False), "layer": torch.nn.Linear(16, 4, False)})
    before = [(weight, weight.clone()) for weight in model.parameters()]
    with pytest.raises(fuse.CheckpointError, match=message):
        fuse.load_checkpoint(model, write(tmp_path / "a.safetensors", tensors, metadata, prefix=""))
    assert all(
        now is old and torch.equal(now, copy) for now, (old, copy) in zip(model.parameters(), before, strict=True)
    )


def test_files_that_are_not_whole_safetensors(tmp_path):
    whole = write(tmp_path / "a.safetensors", {"weight": torch.ones(4, 16)}).read_bytes()
    for size in (0, 5, 30, len(whole) - 1):
        (tmp_path / "a.safetensors").write_bytes(whole[:size])
        with pytest.raises(fuse.CheckpointError, match=r"a\.safetensors is truncated"):
            loaded(tmp_path, (4, 16))
    (tmp_path / "a.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 328\n")
    with pytest.raises(fuse.CheckpointError, match="is a Git LFS pointer"):
        loaded(tmp_path, (4, 16))
    torch.save({}, tmp_path / "a.pt")
    with pytest.raises(fuse.CheckpointError, match="is a pickle"):
        loaded(tmp_path / "a.pt", (4, 16))
    (tmp_path / "a.safetensors.index.json").write_text('{"weight_map": {"layer.weight": "../a.safetensors"}}')
    with pytest.raises(fuse.CheckpointError, match="not in its folder"):
        loaded(tmp_path, (4, 16))


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    model, path = build("llama")[0], tmp_path / "model.safetensors"
    path.write_bytes(b"old")

    def fail(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        fuse.save_checkpoint(model, path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
