"""Accelerated models against stock ones: wiring in fp32, rounding over whole generations."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import interfuse as fuse
from interfuse.adapters.samples import MODELS, OF_ADAPTER, build, distance, predict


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
    if (backend, device.type) == ("triton", "cpu") and name not in ("flux", "minimax_h3", "llama", "deepseek_v3"):
        pytest.skip("too slow in the interpreter")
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
    return model.float(), tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, inputs)


@pytest.mark.parametrize("name", [name for name in OF_ADAPTER if name != "deepseek_v3"])  # which may pick other experts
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
    slack = 1.02 if name in ("wan", "ltx") else 1  # their error comes from outside the blocks, so the two tie
    assert distance(torch.cat(ours), torch.cat(exact)) <= slack * distance(torch.cat(stock), torch.cat(exact))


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


@pytest.mark.parametrize("name", ["flux", "minimax_h3", "flux2", "qwen_image_zero_cond_t"])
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


@pytest.mark.parametrize("name", ["flux2", "qwen_image"])
def test_other_families_keep_their_fp16_clips(name, device):
    model, inputs = build(name, device, torch.float16)
    block, seen = model.transformer_blocks[0], []
    (block.ff_context.linear_out if name == "flux2" else block.txt_mlp.net[2]).weight.mul_(5e4)
    (model.double_stream_modulation_txt.linear if name == "flux2" else block.txt_mod[1]).weight[-96:].mul_(3000)
    block.register_forward_hook(lambda module, args, out: seen.append(out[0]))
    model(**inputs)
    fuse.accelerate(model)
    model(**inputs)
    assert seen[0].abs().max() == seen[1].abs().max() == 65504


@pytest.mark.parametrize("name", ["wan_per_token", "ltx_per_token", "ltx2_per_token", "ltx2_gated"])
def test_per_token_timesteps_make_no_dense_modulation(name, device):
    class Sizes(Recorder):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            self.names += [out.numel()] if torch.is_tensor(out) and {45, 90} & set(out.shape) else []
            return out

    def largest():
        with Sizes() as sizes:
            model(**inputs)
        return max(sizes.names)

    model, inputs = build(name, device)
    dense = 6 * inputs["timestep"].numel() * model.proj_out.in_features
    assert largest() >= dense
    fuse.accelerate(model)
    assert largest() < dense


@pytest.mark.parametrize(("name", "ids"), [("flux", "img_ids"), ("flux2", "img_ids"), ("krea2", "position_ids")])
def test_positions_for_too_many_tokens_are_refused_as_in_stock(name, ids):
    model, inputs = build(name)
    fuse.accelerate(model)
    with pytest.raises(ValueError, match="the table must broadcast"):
        model(**inputs | {ids: torch.cat([inputs[ids]] * 2, -2)})


def test_single_blocks_find_their_streams_joined(device):
    model, inputs = build("flux", device)
    fuse.accelerate(model)
    recorder, block = Recorder(), model.single_transformer_blocks[1]
    block.register_forward_pre_hook(lambda *_: recorder.__enter__() and None)
    block.register_forward_hook(lambda *_: recorder.__exit__(None, None, None))
    model(**inputs)
    assert recorder.names.count("interfuse::adaln") == 2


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


@pytest.mark.parametrize("name", ["llama", "qwen3", "deepseek_v3"])
def test_a_cache_from_stock_code_can_be_continued(name, device):
    model, inputs = build(name, device)
    ids = inputs["input_ids"]
    expected, cache = model(ids).logits[:, -1], model(ids[:, :-1], use_cache=True)
    fuse.accelerate(model)
    name = "cache" if "cache" in cache else "past_key_values"
    torch.testing.assert_close(model(ids[:, -1:], **{name: cache[name]}).logits[:, -1], expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ["llama", "qwen3", "deepseek_v3"])
def test_the_same_tokens_are_generated(name, device):
    model, inputs = build(name, device)
    generate = lambda: model.generate(inputs["input_ids"], max_new_tokens=4, do_sample=False)  # noqa: E731
    expected = generate()
    fuse.accelerate(model)
    assert torch.equal(generate(), expected)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.parametrize("padding", [0, 2])
def test_a_cpu_decodes_each_group_of_heads_together(name, padding, monkeypatch):
    def last_logits():
        options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(ids, attention_mask=mask.long(), **options).logits[-1]

    (model, inputs), shapes, attend = build(name), [], torch.nn.functional.scaled_dot_product_attention
    ids = inputs["input_ids"]
    mask = torch.arange(ids.shape[1]) >= torch.tensor([[0], [padding]])
    expected = last_logits()
    fuse.accelerate(model)
    spy = lambda q, *args, **kwargs: shapes.append(q.shape[1:3]) or attend(q, *args, **kwargs)  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    torch.testing.assert_close(last_logits(), expected, rtol=0, atol=2e-5)
    assert padding or shapes[-1] == (2, 3)


@pytest.mark.hub
def test_real_weights_give_the_same_text():
    from transformers import pipeline

    chat = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32, device="cpu")
    prompt = [{"role": "user", "content": "Why is the sky blue?"}]
    answer = lambda: chat(prompt, max_new_tokens=48, do_sample=False)[0]["generated_text"][-1]["content"]  # noqa: E731
    expected = answer()
    report = fuse.accelerate(chat)
    assert len(report.fused) == 30 * 5 + 2 and not report.skipped
    assert answer() == expected and len(expected) > 100
