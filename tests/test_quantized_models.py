"""Quantized layers and models."""

import copy
import gc
import weakref
from itertools import product

import perplexity
import pytest
import torch
from oracle import randn
from test_features import block_offload, group_offload, lora, sequential_offload
from test_models import Recorder

import interfuse as fuse
from interfuse.adapters import samples
from interfuse.adapters.samples import MODELS, build, distance, predict
from interfuse.backends import scaled
from interfuse.formats import FORMATS

FAMILIES = ["flux", "minimax_h3", "llama"]
OTHERS = [name for name in MODELS if name not in FAMILIES]
BF16 = torch.bfloat16


@pytest.fixture
def native(monkeypatch, device):
    """Quantize activations on a CPU too, as a GPU with the format would."""
    if device.type == "cpu":
        monkeypatch.setattr(scaled, "_native_formats", lambda device: frozenset(FORMATS))
        monkeypatch.setattr(scaled, "torch_serves", lambda *call: False)


def quantized_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, fuse.nn.Linear)}


@pytest.mark.parametrize(("name", "format"), [*product(FAMILIES, FORMATS), *product(OTHERS, ["int8"])])
def test_in_fp32_only_the_weights_change(name, format, device):
    (model, inputs), (stock, _) = build(name, device), build(name, device)
    report = fuse.accelerate(model, quantize=format)
    assert not report.skipped and report == fuse.accelerate(model, quantize=format)
    for path, layer in quantized_layers(model).items():
        stock.get_submodule(path).weight.copy_(layer.weight.dequantize())
    torch.testing.assert_close(predict(model, inputs), predict(stock, inputs), rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    ("name", "format"),
    [*product(FAMILIES, ["fp8", "fp8_tensor", "int8_convrot", "mxfp8", "nvfp4"]), *product(OTHERS, ["fp8", "mxfp8"])],
)
def test_producers_quantize_what_the_layers_would(name, format, device, native):
    model, inputs = build(name, device, BF16)
    exact = predict(model, inputs)
    fuse.accelerate(model, quantize=format)
    fused = predict(model, inputs)
    for layer in quantized_layers(model).values():  # a hooked layer is handed plain tensors
        layer.register_forward_pre_hook(lambda _, args: None if torch.is_tensor(args[0]) else pytest.fail("quantized"))
    assert distance(fused, exact) < 1.5 * distance(predict(model, inputs), exact) < (1.5 if format == "nvfp4" else 0.5)


@pytest.mark.parametrize(("name", "alone"), [("flux", 2 * 2), ("llama", 2)])
def test_only_attention_outputs_are_quantized_in_a_pass_of_their_own(name, alone, device, native):
    class Passes(Recorder):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.names += [args[-2]] if op.name() == "interfuse::activation" else []
            return op(*args, **(kwargs or {}))

    model, inputs = build(name, device, BF16)
    fuse.accelerate(model, quantize="fp8")
    with Passes() as passes:
        model(**inputs)
    in_matmuls = 2 * (name == "llama" and scaled.runs_hopper_kernels(device))  # each such SwiGLU is quantized after it
    assert passes.names.count(None) == alone + in_matmuls


@pytest.fixture
def as_if_long(native, monkeypatch):
    """Gives the tiny models heads of 128, and returns what makes them take the path of a long sequence on an H100."""
    for constant, value in (("HEAD_DIM", 128), ("WIDTH", samples.HEADS * 128), ("AXES", (32, 48, 48))):
        monkeypatch.setattr(samples, constant, value)
    monkeypatch.setitem(samples.SIZES, "attention_head_dim", 128)

    def switch():
        monkeypatch.setattr("interfuse.nn.pieces.TILED_TOKENS", 0)
        monkeypatch.setattr("interfuse.nn.pieces.runs_hopper_kernels", lambda device: True)

    return switch


@pytest.mark.parametrize("name", ["flux", "flux2", "flux2_kv", "qwen_image", "wan", "hunyuan_video", "minimax_h3"])
def test_matmuls_and_attention_write_blocks_for_long_sequences(name, device, as_if_long):
    model, inputs = build(name, device, BF16)
    exact = predict(model, inputs)
    fuse.accelerate(model, quantize="fp8")
    in_rows = predict(model, inputs)
    as_if_long()
    in_blocks = predict(model, inputs)
    assert not torch.equal(in_blocks, in_rows) and distance(in_blocks, exact) < 1.2 * distance(in_rows, exact)


@pytest.mark.parametrize("name", ["flux", "flux2", "hunyuan_video_token_replace"])
def test_single_blocks_fill_one_input_for_long_sequences(name, device, as_if_long):
    exact, (model, inputs) = predict(*build(name, device)), build(name, device, BF16)
    stock = predict(model, inputs)
    fuse.accelerate(model)
    as_if_long()
    with Recorder() as recorder:
        assert distance(predict(model, inputs), exact) < 1.1 * distance(stock, exact)
    assert "aten::addmm_" not in recorder.names


@pytest.mark.parametrize(("name", "format", "dynamic"), [("flux", "fp8", True), ("flux2", None, False)])
def test_long_sequences_compile_whole(name, format, dynamic, device, as_if_long):
    model, inputs = build(name, device, BF16)
    fuse.accelerate(model, quantize=format)
    as_if_long()
    expected = predict(model, inputs)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert distance(predict(model, inputs), expected) < 0.01


@pytest.mark.parametrize(("name", "saved"), [("flux", 2 * 4 + 2 * 2), ("krea2", 2 * 3 + 2), ("qwen3", 2 * 2 + 2)])
def test_siblings_run_as_one_matmul_until_they_are_moved(name, saved, device, native):
    def run():
        with Recorder() as recorder:
            return predict(model, inputs), sum(name.startswith("interfuse::linear") for name in recorder.names)

    model, inputs = build(name, device, BF16)
    fuse.accelerate(model, quantize="int8")
    stacked, few = run()
    for tensor in model.parameters():
        tensor.data = tensor.data.clone()
    apart, many = run()
    assert many - few == saved and distance(stacked, apart) < 0.03
    fuse.accelerate(model)
    assert run()[1] == few


def test_sensitive_and_filtered_layers_are_left_alone():
    model, _ = build("flux")
    report = fuse.accelerate(model, quantize="int8_convrot", filter=lambda name, layer: not name.endswith("to_v"))
    names = {name.split(".", 2)[2] for name in quantized_layers(model)}
    assert all("transformer_blocks" in name for name in quantized_layers(model)) and len(names) == 13
    assert not any("norm" in name or "to_v" in name for name in names)
    assert report.fused["transformer_blocks.0.attn.to_q"] == "quantized to int8_convrot16"  # its width is 96
    assert report.fused["transformer_blocks.0.ff.net.2"] == "quantized to int8_convrot64"
    assert "already in int8" in fuse.accelerate(model, quantize="fp8").skipped["transformer_blocks.0.attn.to_q"]
    with pytest.raises(RuntimeError, match="to_q is quantized and its weights are gone"):
        fuse.restore(model)
    assert "forward" in vars(model.transformer_blocks[0])


def test_each_weight_is_freed_before_the_next_is_quantized():
    (model, _), seen = build("minimax_h3"), []

    def watch(name, layer):
        assert sum(weight() is not None for weight in seen) == 0
        seen.append(weakref.ref(layer.weight))
        return True

    gc.disable()
    try:
        fuse.accelerate(model, quantize="fp8", filter=watch)
    finally:
        gc.enable()
    assert len(seen) == 12


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "int8_convrot", "nvfp4"])
def test_quantizing_needs_at_most_one_more_layer(format, device):
    from interfuse.bench.model_cases import build

    model = build("flux", device, BF16, shrink=4).model
    largest = max(weight.nbytes for name, weight in model.named_parameters() if "blocks" in name and "norm" not in name)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    fuse.accelerate(model, quantize=format)
    print(f"{format}: {(torch.cuda.max_memory_allocated() - before) / largest:.2f} of the largest layer")
    assert torch.cuda.max_memory_allocated() <= before + largest and torch.cuda.memory_allocated() < 0.8 * before


def test_bad_requests_change_nothing(tmp_path):
    model, _ = build("flux")
    with pytest.raises(ValueError, match="quantize must be one of 'fp8'"):
        fuse.accelerate(model, quantize="int4")
    group_offload(model, tmp_path)
    with pytest.raises(ValueError, match="quantize it, and then offload it"):
        fuse.accelerate(model, quantize="fp8")
    assert not quantized_layers(model)


@pytest.mark.parametrize("offload", [group_offload, block_offload, sequential_offload])
@pytest.mark.parametrize("name", ["flux", "wan_per_token"])
@torch.no_grad()
def test_offloading_after_quantizing(name, offload, device, tmp_path):
    model, inputs = build(name, device)
    fuse.accelerate(model, quantize="nvfp4")
    expected = predict(model, inputs)
    offload(model, tmp_path)
    for _ in range(2):
        assert distance(predict(model, inputs), expected) < 1e-5


def test_casts_and_copies_keep_the_scales(device):
    layer = fuse.nn.Linear.from_linear(torch.nn.Linear(64, 32, device=device), "fp8")
    weight = layer.weight.dequantize()
    half = copy.deepcopy(layer).to(BF16)
    assert half.weight.dtype == half.bias.dtype == BF16 and torch.equal(half.weight.dequantize(torch.float32), weight)
    assert half(randn(3, 64, dtype=BF16).to(device)).dtype == BF16
    assert fuse.quantize(torch.ones(256, 1024, dtype=BF16), "nvfp4").nbytes < 0.3 * 2 * 256 * 1024


@torch.no_grad()
def test_lora_is_a_branch_that_can_be_scaled_and_removed(device):
    from peft import LoraConfig, get_peft_model

    ones = torch.nn.Linear(16, 16, bias=False, device=device)
    ones.weight.fill_(1)
    base = torch.nn.Sequential(fuse.nn.Linear.from_linear(ones, "fp8_tensor"))
    model, x = get_peft_model(base, LoraConfig(r=1, lora_alpha=1, target_modules=["0"])), ones.weight[:1]
    base[0].lora_A.default.weight.fill_(1)
    base[0].lora_B.default.weight.fill_(1 / 32)
    assert model(x).tolist() == [[pytest.approx(16.5)] * 16]  # merged and rounded, it would be 16
    base[0].set_scale("default", 2)
    assert model(x).tolist() == [[pytest.approx(17)] * 16]
    with pytest.raises(RuntimeError, match="merge LoRAs and fuse projections before quantizing"):
        model.merge_adapter()
    assert model.unload()(x).tolist() == [[pytest.approx(16)] * 16]


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_lora_before_or_after_quantizing(name, device, native):
    outputs = []
    for steps in ("q", "ql", "lq"):
        model, inputs = build(name, device, BF16)
        for step in steps:
            fuse.accelerate(model, quantize="int8") if step == "q" else lora(model, None)
        outputs.append(predict(model, inputs))
    assert distance(outputs[1], outputs[0]) > 0.1 and distance(outputs[1], outputs[2]) < 1e-6


@torch.no_grad()
def test_diffusers_loads_scales_and_removes_a_lora(device):
    from peft import LoraConfig
    from peft.utils import get_peft_model_state_dict

    (donor, _), (model, inputs) = build("flux", device, BF16), build("flux", device, BF16)
    donor.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=["to_v", "proj_mlp"], init_lora_weights=False))
    fuse.accelerate(model, quantize="fp8")
    plain, wanted = predict(model, inputs), predict(donor, inputs)
    model.load_lora_adapter(get_peft_model_state_dict(donor), prefix=None, adapter_name="style")
    assert distance(predict(model, inputs), wanted) < 0.5 * distance(plain, wanted)
    assert distance(predict(model, inputs | {"joint_attention_kwargs": {"scale": 0.0}}), plain) < 0.02
    model.delete_adapters("style")
    assert distance(predict(model, inputs), plain) < 0.02


@pytest.mark.parametrize("name", ["flux", "minimax_h3"])
@torch.no_grad()
def test_compiles_to_one_graph(name, device, native):
    model, inputs = build(name, device, BF16)
    fuse.accelerate(model, quantize="fp8")
    expected = predict(model, inputs)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    assert distance(predict(model, inputs), expected) < 0.02


@pytest.mark.hub
@pytest.mark.parametrize("format", ["fp8", "int8_convrot"])
def test_perplexity_rises_by_less_than_five_percent(format):
    assert perplexity.of_smollm(format, activations=True) < 1.05 * perplexity.of_smollm()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_checkpoint_goes_from_a_gpu_to_a_gpu(format, device, tmp_path):
    (model, inputs), path = build("flux", device, BF16), tmp_path / "model.safetensors"
    fuse.accelerate(model, quantize=format)
    fuse.save_checkpoint(model, path)
    with torch.device("meta"):
        twin = type(model).from_config(model.config).to(BF16).eval().requires_grad_(False)
    fuse.load_checkpoint(twin, path, device=device)
    fuse.accelerate(twin)
    assert torch.equal(predict(twin, inputs), predict(model, inputs))
