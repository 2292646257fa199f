"""Accelerating must not break, or silently drop, what else is done to a model."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch

import interfuse as fuse
from interfuse.adapters.samples import build, distance, predict

FAMILIES = ["flux", "minimax_h3", "llama"]
DIFFUSERS = FAMILIES[:2]


def lora(model, tmp_path):
    from peft import LoraConfig, inject_adapter_in_model

    torch.manual_seed(1)
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear) and "." in name]
    inject_adapter_in_model(LoraConfig(r=2, target_modules=linears, init_lora_weights=False), model)


def hooks_on_every_child(model, tmp_path):
    for module in model.modules():
        if not list(module.children()):
            module.register_forward_hook(lambda _, args, out: out * 1.01 if torch.is_tensor(out) else None)


def sequential_offload(model, tmp_path):
    from accelerate import cpu_offload

    cpu_offload(model, next(model.parameters()).device)


def group_offload(model, tmp_path):
    from diffusers.hooks import apply_group_offloading

    device = next(model.parameters()).device
    apply_group_offloading(model, device, offload_type="leaf_level", offload_to_disk_path=str(tmp_path))


def layerwise_casting(model, tmp_path):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def fused_qkv(model, tmp_path):
    model.fuse_qkv_projections()
    for name, weight in model.named_parameters():
        if "qkv" in name:
            weight.data.mul_(1.1)


def skipped_layers(model, tmp_path):
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    apply_layer_skip(model, LayerSkipConfig([0], "transformer_blocks", skip_attention=False, skip_ff=True))


FEATURES = [(name, feature) for name in FAMILIES for feature in (lora, hooks_on_every_child, sequential_offload)]
FEATURES += [(name, feature) for name in DIFFUSERS for feature in (group_offload, layerwise_casting, fused_qkv)]
FEATURES += [("flux", skipped_layers)]


@pytest.mark.parametrize(("name", "feature"), FEATURES)
@pytest.mark.parametrize("accelerate_first", [False, True])
@torch.no_grad()
def test_feature_keeps_working(name, feature, accelerate_first, device, tmp_path):
    stock, inputs = build(name, device)
    plain = predict(stock, inputs)
    feature(stock, tmp_path / "stock")
    expected = predict(stock, inputs)
    assert "offload" in feature.__name__ or distance(expected, plain) > 1e-3

    model, _ = build(name, device)
    steps = [fuse.accelerate, lambda model: feature(model, tmp_path / "ours")]
    for step in steps if accelerate_first else reversed(steps):
        step(model)
    torch.testing.assert_close(predict(model, inputs), expected, rtol=0, atol=5e-5)
    fuse.restore(model)
    assert torch.equal(predict(model, inputs), expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_come_from_the_stock_code(name, device):
    gradients = []
    for accelerated in (False, True):
        model, inputs = build(name, device)
        if accelerated:
            fuse.accelerate(model)
        predict(model.requires_grad_(), inputs).square().sum().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
    assert distance(*gradients) < 1e-6


@pytest.mark.parametrize("name", FAMILIES)
def test_float64_runs_the_stock_code(name):
    model, inputs = build(name, dtype=torch.float64)
    expected = predict(model.double(), inputs)
    fuse.accelerate(model)
    assert torch.equal(predict(model, inputs), expected)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16, torch.float16])
def test_autocast(name, weights, device):
    model, inputs = build(name, device, weights)
    with torch.autocast(device.type, torch.bfloat16):
        try:
            expected = predict(model, inputs)
        except RuntimeError:
            pytest.skip("the stock model cannot mix these dtypes")
        fuse.accelerate(model)
        assert distance(predict(model, inputs), expected) < 0.05


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("fused_projections", [False, True])
def test_compiles_to_one_graph(name, fused_projections, device):
    model, inputs = build(name, device)
    if fused_projections and name != "llama":
        model.fuse_qkv_projections()
    expected, graphs = predict(model, inputs), []
    fuse.accelerate(model)

    def backend(graph, example_inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("inductor" if device.type == "cuda" else "aot_eager")(graph, example_inputs)

    torch.compiler.reset()
    if name == "llama":
        model.compile(fullgraph=True, backend=backend)
    else:
        model.compile_repeated_blocks(fullgraph=True, backend=backend)
    with torch.no_grad():
        torch.testing.assert_close(predict(model, inputs), expected, rtol=0, atol=2e-5)
    assert 0 < len(graphs) <= 3 and all("interfuse.rope" in code for code in graphs)


@pytest.mark.parametrize("name", FAMILIES)
def test_copies_have_their_own_weights(name):
    model, inputs = build(name)
    fuse.accelerate(model)
    expected, copies = predict(model, inputs), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for weight in model.parameters():
        weight.zero_()
    assert torch.equal(predict(copies[0], inputs), expected)
    assert distance(predict(copies[1], inputs), expected) < 1e-5


def test_twice_is_harmless_and_other_instances_are_untouched():
    (model, inputs), (other, _) = build("flux"), build("flux")
    expected = predict(other, inputs)
    assert fuse.accelerate(model) == fuse.accelerate(model)
    assert torch.equal(predict(other, inputs), expected) and not torch.equal(predict(model, inputs), expected)
    fuse.restore(model)
    assert torch.equal(predict(model, inputs), expected)


def test_unknown_code_is_left_alone_and_reported():
    model, inputs = build("flux")
    double, single = model.transformer_blocks, model.single_transformer_blocks

    class Halved(type(double[0].attn.processor)):
        def __call__(self, attn, *args):
            return tuple(out / 2 for out in super().__call__(attn, *args))

    class Subclass(type(single[0])):
        def forward(self, **kwargs):
            return tuple(out * 2 for out in super().forward(**kwargs))

    double[0].attn.set_processor(Halved())
    single[0].__class__ = Subclass
    single[1].forward = lambda hidden_states, encoder_hidden_states, **_: (encoder_hidden_states, hidden_states)
    expected = predict(model, inputs)
    report = fuse.accelerate(model)
    assert report.skipped == {
        "transformer_blocks.0.attn": "runs its stock code while its processor is Halved",
        "single_transformer_blocks.0": (
            "Subclass is a subclass of FluxSingleTransformerBlock and may compute something else"
        ),
        "single_transformer_blocks.1": "other code has replaced its forward",
    }
    assert distance(predict(model, inputs), expected) < 1e-5


def test_report_of_a_pipeline():
    pipeline = SimpleNamespace(components={"transformer": build("flux")[0], "vae": torch.nn.Conv2d(1, 1, 1), "x": None})
    report = fuse.accelerate(pipeline)
    assert len(report.fused) == 13 and report.skipped == {"vae": "there is no adapter for Conv2d"}
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert lines[0] == "Fused 13 modules" and "2 x transformer.transformer_blocks.*.attn QK norm + RoPE" in lines


def test_nothing_to_fuse(monkeypatch):
    assert str(fuse.accelerate(torch.nn.Linear(2, 2))).startswith("Nothing was fused")
    with pytest.raises(TypeError, match="pipeline that holds one, got str"):
        fuse.accelerate("flux")
    model, _ = build("flux")
    monkeypatch.setattr("diffusers.__version__", "0.30.1")
    assert fuse.accelerate(model).skipped == {"FluxTransformer2DModel": "needs diffusers 0.44 or later, found 0.30.1"}
