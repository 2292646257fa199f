"""Where the fused code cannot be trusted to compute what stock code does, stock code runs and the report says so."""

import copy
import pickle
from functools import wraps
from types import SimpleNamespace

import pytest
import torch

import interfuse as fuse
from interfuse.adapters import verifying
from interfuse.adapters.samples import build, distance, predict

FAMILIES = ["flux", "minimax_h3", "llama", "wan_per_token", "z_image"]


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


@pytest.mark.parametrize("name", ["flux", "llama"])
def test_a_pickled_model_loads(name):
    model, inputs = build(name)
    fuse.accelerate(model)
    assert distance(predict(pickle.loads(pickle.dumps(model)), inputs), predict(model, inputs)) < 1e-5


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
    assert len(report.fused) == 14 and report.skipped == {"vae": "there is no adapter for Conv2d"}
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert lines[0] == "Fused 14 modules" and "2 x transformer.transformer_blocks.*.attn QK norm + RoPE" in lines


def test_nothing_to_fuse(monkeypatch):
    assert str(fuse.accelerate(torch.nn.Linear(2, 2))).startswith("Nothing was fused")
    with pytest.raises(TypeError, match="pipeline that holds one, got str"):
        fuse.accelerate("flux")
    model, _ = build("flux")
    monkeypatch.setattr("diffusers.__version__", "0.30.1")
    assert fuse.accelerate(model).skipped == {"FluxTransformer2DModel": "needs diffusers 0.44 or later, found 0.30.1"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda stock: lambda self, x, text, temb, rotary: 1.01 * stock(self, x, text, temb, rotary), "takes"),
        (lambda stock: wraps(stock)(lambda *args: 1.001 * stock(*args)), "compute something else: a tiny wan differs"),
        (lambda stock: wraps(stock)(lambda *args: stock(*args)[0, 0, 0, 0]), "does not fit the installed library"),
    ],
)
def test_a_changed_block_is_noticed(change, reason, monkeypatch):
    model, _ = build("wan")
    assert not fuse.accelerate(copy.deepcopy(model)).skipped
    cls = type(model.blocks[0])
    monkeypatch.setattr(cls, "forward", change(cls.forward))
    report = fuse.accelerate(model, quantize="fp8")
    assert not report.fused and reason in report.skipped["WanTransformer3DModel"]


def test_a_block_with_a_newer_option_is_left_alone(monkeypatch):
    model, inputs = build("krea2")
    first, second = model.transformer_blocks
    stock = type(first).forward

    def forward(self, hidden_states, temb, image_rotary_emb, attention_mask=None):
        out = stock(self, hidden_states, temb, image_rotary_emb, attention_mask)
        return self.post_norm(out) if hasattr(self, "post_norm") else out

    monkeypatch.setattr(type(first), "forward", forward)
    first.post_norm, second.unused = torch.nn.Tanh(), torch.nn.Tanh()
    expected = predict(model, inputs)
    assert fuse.accelerate(model).skipped == {
        "transformer_blocks.0": "it has post_norm, which the adapter does not know"
    }
    assert distance(predict(model, inputs), expected) < 1e-5


def test_verifying_neither_feels_nor_changes_the_callers_settings():
    from diffusers.models.attention_dispatch import attention_backend

    model, _ = build("qwen_image")
    verifying._compare.cache_clear()
    state = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode(), attention_backend("_native_efficient"):
        assert not fuse.accelerate(model).skipped
    assert torch.equal(torch.get_rng_state(), state)


def test_a_foreign_quantized_layer_runs_its_own_code():
    class Rounding(torch.nn.Linear):
        def forward(self, x):
            return super().forward((4 * x).round() / 4)

    model, inputs = build("flux2", seed=1)
    plain = predict(model, inputs)
    model.single_transformer_blocks[1].attn.to_out.__class__ = Rounding
    expected, name = predict(model, inputs), "single_transformer_blocks.1.attn.to_out"
    assert fuse.accelerate(model).skipped == {name: "Rounding is another library's, so the layer runs its own code"}
    assert distance(predict(model, inputs), expected) < 1e-5 < 1e-3 < distance(plain, expected)
