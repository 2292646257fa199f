"""What people do to a model keeps working, whether they do it before or after `accelerate`."""

import copy
from contextlib import nullcontext
from functools import wraps

import pytest
import torch

import interfuse as fuse
from interfuse.adapters.samples import OF_ADAPTER, build, distance, predict

EVERY = [names[-1] for names in OF_ADAPTER.values()]  # each family's most involved variant
LANGUAGE = ["llama", "qwen3", "deepseek_v3_plain_q"]
DIFFUSION = [name for name in EVERY if name not in LANGUAGE]
CACHEABLE = ["flux", "qwen_image", "wan_per_token", "ltx_per_token", "hunyuan_video"]


def nudged(inputs):
    return {key: value * 1.5 for key, value in inputs.items() if key == "hidden_states"}


def lora(model, tmp_path):
    from peft import LoraConfig, inject_adapter_in_model

    torch.manual_seed(1)
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear) and "." in name]
    inject_adapter_in_model(LoraConfig(r=2, target_modules=linears, init_lora_weights=False), model)


def hooks_on_every_child(model, tmp_path):
    for module in model.modules():
        if not list(module.children()):
            module.register_forward_hook(lambda _, args, out: out * 1.01 if torch.is_tensor(out) else None)


def hooks_on_every_parent(model, tmp_path):
    """They also look at their arguments, which must be what stock code passes."""

    def hook(module, args, kwargs, out):
        assert "rows" not in kwargs and not any(isinstance(x, fuse.Quantized) for x in (*args, *kwargs.values()))
        return out * 1.02 if torch.is_tensor(out) else None

    for module in model.modules():
        if list(module.children()):
            module.register_forward_hook(hook, with_kwargs=True)


def sequential_offload(model, tmp_path):
    """Weights on the meta device or on disk hold nothing, so a right result shows that they were fetched."""
    from accelerate import cpu_offload

    cpu_offload(model, next(model.parameters()).device)


def model_offload(model, tmp_path):
    from accelerate import cpu_offload_with_hook

    cpu_offload_with_hook(model, next(model.parameters()).device)
    hook, bring = model._hf_hook, model._hf_hook.pre_forward  # without a GPU it moves nothing, so it is watched
    hook.pre_forward = lambda module, **inputs: bring(module, **inputs | nudged(inputs))


def group_offload(model, tmp_path):
    from diffusers.hooks import apply_group_offloading

    device = next(model.parameters()).device
    apply_group_offloading(model, device, offload_type="leaf_level", offload_to_disk_path=str(tmp_path))


def block_offload(model, tmp_path):
    device = next(model.parameters()).device
    model.enable_group_offload(device, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))


def layerwise_casting(model, tmp_path):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def fused_qkv(model, tmp_path):
    model.fuse_qkv_projections()
    for name, weight in model.named_parameters():
        if "qkv" in name or "_kv" in name:
            weight.data.mul_(1.3)


def skipped_layers(model, tmp_path):
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    apply_layer_skip(model, LayerSkipConfig([0], "transformer_blocks", skip_attention=False, skip_ff=True))


def skipped_scores(model, tmp_path):
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    apply_layer_skip(model, LayerSkipConfig([1], skip_attention=False, skip_attention_scores=True, skip_ff=False))


def first_block_cache(model, tmp_path):
    from diffusers import FirstBlockCacheConfig

    model.enable_cache(FirstBlockCacheConfig(threshold=1e9))


def magnitude_cache(model, tmp_path):
    from diffusers import MagCacheConfig

    model.enable_cache(MagCacheConfig(threshold=1e9, retention_ratio=0, num_inference_steps=4, mag_ratios=[1.0] * 4))


def attention_cache(model, tmp_path):
    from diffusers import PyramidAttentionBroadcastConfig

    model.enable_cache(PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500))


def attention_backend(model, tmp_path):
    """One that is told apart by its result."""
    for module in model.modules():
        if hasattr(getattr(module, "processor", None), "_attention_backend"):
            module.processor._attention_backend = "_native_math"


def another_dtype_and_back(model, tmp_path):
    model.to(torch.bfloat16).to(torch.float32)


def saved_and_loaded(model, tmp_path):
    for weight in model.parameters():
        weight.mul_(1.1)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    for weight in model.parameters():
        weight.zero_()
    model.load_state_dict(loaded.state_dict())


@pytest.fixture(autouse=True)
def flipping_backend(monkeypatch):
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    name, backends = AttentionBackendName._NATIVE_MATH, _AttentionBackendRegistry._backends
    monkeypatch.setitem(backends, name, lambda real=backends[name], **arguments: real(**arguments).flip(-1))


FEATURES = {
    lora: EVERY,
    hooks_on_every_child: EVERY,
    hooks_on_every_parent: EVERY,
    sequential_offload: [name for name in EVERY if "ltx2" not in name],  # whose stock output it cannot move
    model_offload: ["flux", "wan_per_token", "ltx"],
    group_offload: ["flux", "minimax_h3", "wan_per_token", "qwen_image"],
    block_offload: ["flux2", "wan_per_token", "ltx2_per_token"],
    layerwise_casting: ["flux", "minimax_h3", "flux2", "wan", "krea2"],
    fused_qkv: ["flux", "minimax_h3", "flux2", "wan_image"],
    skipped_layers: ["flux", "hunyuan_video"],
    skipped_scores: ["qwen_image"],
    first_block_cache: CACHEABLE,
    magnitude_cache: ["flux", "wan_per_token"],
    attention_cache: ["flux", "hunyuan_video"],
    attention_backend: DIFFUSION,
    another_dtype_and_back: ["flux", "wan", "qwen3"],
    saved_and_loaded: ["flux", "wan", "qwen3"],
}


def two_steps(model, inputs):
    """The second has other latents, and is what a cache gets wrong on purpose."""
    with model.cache_context("cond") if getattr(model, "is_cache_enabled", False) else nullcontext():
        steps = torch.cat([predict(model, inputs), predict(model, inputs | nudged(inputs))])
    if getattr(model, "is_cache_enabled", False):
        model._reset_stateful_cache()
    return steps


@pytest.mark.parametrize(("feature", "name"), [(feature, name) for feature in FEATURES for name in FEATURES[feature]])
@torch.no_grad()
def test_feature_keeps_working(feature, name, device, tmp_path):
    stock, inputs = build(name, device)
    plain = two_steps(stock, inputs)
    feature(stock, tmp_path / "stock")
    expected = two_steps(stock, inputs)
    assert feature in (sequential_offload, group_offload, block_offload) or distance(expected, plain) > 1e-3

    for order in (1, -1):
        model, _ = build(name, device)
        for step in [fuse.accelerate, lambda model, order=order: feature(model, tmp_path / str(order))][::order]:
            step(model)
        torch.testing.assert_close(two_steps(model, inputs), expected, rtol=0, atol=5e-5)
        assert feature is not sequential_offload or all(weight.is_meta for weight in model.parameters())
        fuse.restore(model)
        assert torch.equal(two_steps(model, inputs), expected)


@pytest.mark.parametrize("name", EVERY)
@torch.no_grad()
def test_a_patched_class_is_obeyed(name, device, monkeypatch):
    model, inputs = build(name, device)
    fuse.accelerate(model)
    plain, forward = predict(model, inputs), torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", wraps(forward)(lambda layer, x: 1.05 * forward(layer, x)))
    patched = predict(model, inputs)
    fuse.restore(model)
    torch.testing.assert_close(patched, predict(model, inputs), rtol=0, atol=5e-5)
    assert distance(patched, plain) > 1e-3


@pytest.mark.parametrize(
    ("name", "compile_first"),
    # diffusers compiles neither LTX-2's perturbed attention nor HunyuanVideo's token-replacing blocks.
    [(name.replace("gated", "per_token").removesuffix("_token_replace"), False) for name in DIFFUSION]
    + [("flux", True), ("wan_per_token", True)],
)
@torch.no_grad()
def test_repeated_blocks_compile_whole(name, compile_first, device):
    model, inputs = build(name, device)
    expected, graphs = predict(model, inputs), []

    def backend(graph, example_inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("inductor" if device.type == "cuda" else "aot_eager")(graph, example_inputs)

    torch.compiler.reset()
    steps = [lambda: fuse.accelerate(model), lambda: model.compile_repeated_blocks(fullgraph=True, backend=backend)]
    for step in steps[:: -1 if compile_first else 1]:
        step()
    torch.testing.assert_close(predict(model, inputs), expected, rtol=0, atol=2e-5)
    assert 0 < sum("interfuse.rope" in code for code in graphs) <= 4


@pytest.mark.parametrize("name", ["llama", "qwen3", "wan_per_token"])
@torch.no_grad()
def test_a_whole_model_compiles_to_one_graph(name, device):
    model, inputs = build(name, device)
    expected = predict(model, inputs)
    fuse.accelerate(model)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    torch.testing.assert_close(predict(model, inputs), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ["flux", "wan_per_token", "qwen3"])
@pytest.mark.parametrize("copy_first", [False, True])
def test_copies_have_their_own_weights(name, copy_first):
    model, inputs = build(name)
    stock = predict(model, inputs)
    twin = copy.deepcopy(model) if copy_first else None
    fuse.accelerate(model)
    expected, twin = stock if copy_first else predict(model, inputs), twin or copy.deepcopy(model)
    for weight in model.parameters():
        weight.zero_()
    assert torch.equal(predict(twin, inputs), expected)
    assert any("forward" in vars(module) for module in twin.modules()) != copy_first


def flux_pipeline():
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline

    model, inputs = build("flux")
    pipeline = FluxPipeline(FlowMatchEulerDiscreteScheduler(), None, None, None, None, None, model)
    prompt = {"prompt_embeds": inputs["encoder_hidden_states"], "pooled_prompt_embeds": inputs["pooled_projections"]}
    return pipeline, prompt | {"height": 48, "width": 80}


def wan_pipeline():
    from diffusers import UniPCMultistepScheduler, WanPipeline

    model, inputs = build("wan")
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipeline = WanPipeline(None, None, None, scheduler, model, expand_timesteps=True)
    text = inputs["encoder_hidden_states"]
    prompt = {"prompt_embeds": text[:1], "negative_prompt_embeds": text[1:]}
    return pipeline, prompt | {"height": 48, "width": 80, "num_frames": 5}


@pytest.mark.parametrize("make", [flux_pipeline, wan_pipeline])
@pytest.mark.parametrize("order", [1, -1])
def test_a_whole_pipeline_with_a_cache(make, order, device):
    def run(*steps):
        pipeline, arguments = make()
        pipeline.to(device).set_progress_bar_config(disable=True)
        reports = [step(pipeline) for step in steps]
        assert all(report.fused and not report.skipped for report in reports if report)
        arguments = {key: value.to(device) if torch.is_tensor(value) else value for key, value in arguments.items()}
        generator = torch.Generator().manual_seed(0)
        return pipeline(**arguments, num_inference_steps=3, generator=generator, output_type="latent")[0]

    def cache(pipeline):
        first_block_cache(pipeline.transformer, None)

    expected = run(cache)
    assert distance(run(*[fuse.accelerate, cache][::order]), expected) < 1e-5 < 1e-3 < distance(run(), expected)
