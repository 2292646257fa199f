"""Accelerated models against stock ones: wiring in fp32, rounding over whole generations."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import interfuse as fuse
from interfuse.adapters.samples import MODELS, build, distance, predict


class Recorder(TorchDispatchMode):
    """The names of the ops that run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name().partition(".")[0])
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", MODELS)
def test_matches_stock_in_fp32(name, backend, device):
    model, inputs = build(name, device)
    expected, keys = predict(model, inputs), list(model.state_dict())
    report = fuse.accelerate(model)
    assert report.fused and not report.skipped
    torch.testing.assert_close(predict(model, inputs), expected, rtol=0, atol=2e-5)
    assert list(model.state_dict()) == keys
    fuse.restore(model)
    assert torch.equal(predict(model, inputs), expected)
    assert not any("forward" in vars(module) for module in model.modules())


def widened(model, inputs):
    """In fp32, with the values that half precision held, so that only the arithmetic differs."""
    return model.float(), {
        k: v.float() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in inputs.items()
    }


@pytest.mark.parametrize("name", ["flux", "minimax_h3", "llama"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_fp32_as_stock(name, dtype, device):
    stock, ours, exact = [], [], []
    for seed in range(6):
        model, inputs = build(name, device, dtype, seed)
        stock.append(predict(model, inputs))
        fuse.accelerate(model)
        ours.append(predict(model, inputs))
        fuse.restore(model)
        exact.append(predict(*widened(model, inputs)))
    assert distance(torch.cat(ours), torch.cat(exact)) <= distance(torch.cat(stock), torch.cat(exact))


def sample(name, device, dtype, seed, accelerated):
    """Twenty Euler steps."""
    model, inputs = build(name, device, torch.bfloat16, seed)
    if dtype == torch.float32:
        model, inputs = widened(model, inputs)
    if accelerated:
        fuse.accelerate(model)
    x = inputs["hidden_states"].float()
    for step in range(20):
        timestep = torch.full_like(inputs["timestep"], 2.0 ** -(step // 2))  # exact in bf16, also times 1000
        x = x - model(**inputs | {"hidden_states": x.to(dtype), "timestep": timestep}).sample.float() / 20
    return x


@pytest.mark.parametrize("name", ["flux", "minimax_h3"])
def test_a_sampling_loop_drifts_no_more_than_stock(name, device):
    exact, stock, ours = (
        torch.stack([sample(name, device, dtype, seed, accelerated) for seed in range(4)])
        for dtype, accelerated in ((torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True))
    )
    print(f"{name}: stock {distance(stock, exact):.2e}, accelerated {distance(ours, exact):.2e}")
    assert distance(ours, exact) <= distance(stock, exact)


@pytest.mark.parametrize("name", ["flux", "minimax_h3"])
def test_blocks_neither_copy_nor_run_eager_glue(name, device):
    model, inputs = build(name, device)
    fuse.accelerate(model)
    blocks, recorder = [model.transformer_blocks[0], *getattr(model, "single_transformer_blocks", [])[:1]], Recorder()
    for block in blocks:
        block.register_forward_pre_hook(lambda *_: recorder.__enter__() and None)
        block.register_forward_hook(lambda *_: recorder.__exit__(None, None, None))
    model(**inputs)
    assert {"interfuse::adaln", "interfuse::rope", "interfuse::linear"} <= set(recorder.names)
    glue = {"cat", "clone", "copy_", "mul", "add", "gelu", "native_layer_norm", "index_select", "rsqrt"}
    assert not {f"aten::{op}" for op in glue} & set(recorder.names)


def test_flux_keeps_its_fp16_clips(backend, device):
    model, _ = build("flux", device, torch.float16)
    text, image = torch.full((2, 2, 3, 96), 60000.0).half()
    temb, double, single = torch.zeros(2, 96).half(), model.transformer_blocks[0], model.single_transformer_blocks[0]
    for gates in (double.norm1_context.linear.bias[-96:], single.norm.linear.bias[-96:]):
        gates.fill_(1)
    for last in (double.ff_context.net[2], single.proj_out):
        last.bias.fill_(60000)
    fuse.accelerate(model)
    assert (double(image, text, temb)[0] == 65504).all()
    assert all((out == 65504).all() for out in single(image, text, temb))


@pytest.mark.parametrize("name", MODELS)
def test_blocks_never_write_their_inputs(name, device):
    model, inputs = build(name, device)
    fuse.accelerate(model)
    seen = []

    def keep(module, args, kwargs):
        seen.extend((t, t.clone()) for t in (*args, *kwargs.values()) if torch.is_tensor(t))

    for module in model.modules():
        module.register_forward_pre_hook(keep, with_kwargs=True) if "forward" in vars(module) else None
    model(**inputs)
    assert len(seen) > 10 and all(torch.equal(now, before) for now, before in seen)


def test_llama_generates_the_same_tokens_with_a_cache(backend, device):
    model, inputs = build("llama", device)
    generate = lambda: model.generate(inputs["input_ids"], max_new_tokens=4, do_sample=False)  # noqa: E731
    expected = generate()
    fuse.accelerate(model)
    assert torch.equal(generate(), expected)


@pytest.mark.hub
def test_real_weights_give_the_same_text():
    from transformers import pipeline

    chat = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32, device="cpu")
    prompt = [{"role": "user", "content": "Why is the sky blue?"}]
    answer = lambda: chat(prompt, max_new_tokens=48, do_sample=False)[0]["generated_text"][-1]["content"]  # noqa: E731
    expected = answer()
    report = fuse.accelerate(chat)
    assert len(report.fused) == 30 * 5 + 1 and not report.skipped
    assert answer() == expected and len(expected) > 100
