"""A block that is played from a tape gives what its Python would, whatever changes between the calls."""

import gc
import weakref
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from test_features import FEATURES, flipping_backend, lora, two_steps  # noqa: F401  # a fixture
from torch.utils._pytree import tree_map_only

import interfuse as fuse
from interfuse.adapters import repeating
from interfuse.adapters.samples import MODELS, build, distance, predict
from interfuse.dispatch.tape import Tape, record

DIFFUSION = [name for name in MODELS if not name.startswith(("llama", "qwen3", "deepseek"))]


@pytest.fixture
def plays(monkeypatch):
    """A list that grows with each."""
    plays, play = [], Tape.play
    monkeypatch.setattr(Tape, "play", lambda *call: plays.append(0) or play(*call))
    return plays


@pytest.fixture
def quickly(device, monkeypatch):
    """Without a GPU, the reference's ops go on the tape, in place of the interpreter's slow kernels."""
    monkeypatch.setattr(repeating, "backend_for", lambda device: "triton")
    with fuse.use_backend("triton" if device.type == "cuda" else "reference"), torch.no_grad():
        yield


@contextmanager
def untaped():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repeating, "_is_watched", lambda: True)
        yield


def taped(name, device, dtype=torch.float32, quantize=None):
    model, inputs = build(name, device, dtype)
    fuse.accelerate(model, quantize)
    for _ in range(2):
        predict(model, inputs)
    return model, inputs


def assert_plays_right(model, inputs, plays):
    """With other values in the weights and the inputs than the tape was made with."""
    for weight in model.parameters():
        weight.mul_(1.1) if weight.is_floating_point() else None
    states = {key: value for key, value in inputs.items() if key.endswith("hidden_states")}
    inputs = inputs | tree_map_only(torch.Tensor, torch.randn_like, states)
    with untaped():
        expected = predict(model, inputs)
    plays.clear()
    assert torch.equal(predict(model, inputs), expected) and plays


@pytest.mark.parametrize("quantize", [None, "fp8"])
@pytest.mark.parametrize("name", [name for name in DIFFUSION if name != "flux2_kv"])  # which has a cache
def test_our_kernels_are_played(name, quantize, device, plays):
    if device.type == "cpu" and (name, quantize) not in (("flux", None), ("minimax_h3", "fp8")):
        pytest.skip("too slow in the interpreter")
    with fuse.use_backend("triton"), torch.inference_mode() if quantize else torch.no_grad():
        assert_plays_right(*taped(name, device, torch.bfloat16, quantize), plays)


@pytest.mark.parametrize("name", ["flux_controlnet", "flux2", "qwen_image", "krea2", "wan_image", "ltx2", "z_image"])
def test_torchs_ops_are_played(name, device, plays, quickly):
    assert_plays_right(*taped(name, device), plays)


@pytest.mark.parametrize("feature", [feature for feature in FEATURES if "flux" in " ".join(FEATURES[feature])])
def test_a_feature_that_comes_after_the_tape(feature, device, tmp_path, quickly):
    (stock, _), (model, inputs) = build("flux", device), taped("flux", device)
    feature(stock, tmp_path / "stock")
    feature(model, tmp_path / "ours")
    for _ in range(2):
        torch.testing.assert_close(two_steps(model, inputs), two_steps(stock, inputs), rtol=0, atol=5e-5)


def flipped(function):
    return lambda *args, **kwargs: function(*args, **kwargs).flip(-1)


def watch_every_module(block, patch):
    hook = lambda module, args, out: 2 * out if module is block.attn.to_v else None  # noqa: E731
    patch.setitem(torch.nn.modules.module._global_forward_hooks, -1, hook)


@pytest.mark.parametrize(
    "change",
    [
        lambda block, patch: setattr(block.norm2, "eps", 1.0),
        lambda block, patch: setattr(block.attn.to_v, "bias", None),
        lambda block, patch: setattr(block.attn.to_k, "weight", block.attn.to_q.weight),
        lambda block, patch: setattr(block.attn.to_v.weight, "data", block.attn.to_v.weight.T),
        lambda block, patch: setattr(block.norm1, "silu", torch.nn.ReLU().eval()),
        lambda block, patch: setattr(block.attn.to_v, "forward", flipped(block.attn.to_v.forward)),
        lambda block, patch: patch.setattr(torch.nn.SiLU, "forward", flipped(torch.nn.SiLU.forward)),
        lambda block, patch: patch.setattr(F, "scaled_dot_product_attention", flipped(F.scaled_dot_product_attention)),
        lambda block, patch: setattr(block.attn.to_v.weight, "data", block.attn.to_v.weight * 2),
        lambda block, patch: setattr(block.ff.net, "2", block.ff_context.net[2]),
        lambda block, patch: block.attn.to_v.register_forward_pre_hook(lambda _, args: 2 * args[0]),
        lambda block, patch: fuse.accelerate(block, "int8"),
        watch_every_module,
    ],
)
def test_a_change_to_one_block_is_noticed(change, device, monkeypatch, quickly):
    model, inputs = taped("flux", device)
    before = predict(model, inputs)
    change(model.transformer_blocks[1], monkeypatch)
    with untaped():
        expected = predict(model, inputs)
    assert distance(expected, before) > 1e-5
    assert all(torch.equal(predict(model, inputs), expected) for _ in range(3))


def test_a_lora_is_played_at_its_current_scale(device, plays, quickly):
    from peft.tuners.lora import LoraLayer

    model, inputs = build("flux", device)
    lora(model, None)
    fuse.accelerate(model.eval().requires_grad_(False))
    for scale in (1, 0.5):
        for layer in model.modules():
            layer.set_scale("default", scale) if isinstance(layer, LoraLayer) else None
        for _ in range(2):
            predict(model, inputs)
        assert_plays_right(model, inputs, plays)


def test_tapes_keep_no_weight_alive_and_are_bounded(device, monkeypatch, quickly):
    monkeypatch.setattr(repeating, "MAX_CALLS", 8)
    model, inputs = taped("flux", device)
    weights = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    assert any(isinstance(known, Tape) for known in repeating._calls.values())
    del model
    gc.collect()
    assert not any(weight() is not None for weight in weights)

    model, inputs = taped("flux", device)
    for length in range(1, inputs["img_ids"].shape[0]):
        predict(
            model,
            inputs | {"hidden_states": inputs["hidden_states"][:, :length], "img_ids": inputs["img_ids"][:length]},
        )
        assert len(repeating._calls) <= 8


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, stranger: x + stranger,
        lambda x, stranger: x * x.sum().item(),
        lambda x, stranger: x + 1 if x.sum() > 0 else x,
        lambda x, stranger: x[x > 0],
        lambda x, stranger: (x + 1).unsqueeze_(0),
        lambda x, stranger: NotImplemented,
    ],
)
def test_what_a_tape_cannot_repeat_is_refused(call, mode):
    x, stranger = torch.randn(2, 5)[0].clone(), torch.randn(5)
    with mode():
        assert record(lambda: call(x, stranger), [x])[1] is None


def test_a_tape_frees_each_tensor_after_its_last_use():
    def call(x):
        halves = (x + 1).view(torch.int32).chunk(2)
        return (halves[0] ^ halves[1]).abs(), x[1:]

    x, other = torch.randn(6), torch.randn(6)
    _, tape = record(lambda: call(x), [x])
    assert [spent for _, spent in tape.steps] == [[], [2], [3]]
    assert all(map(torch.equal, tape.play([other], [other.data_ptr()]), call(other)))
