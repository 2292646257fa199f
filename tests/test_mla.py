"""The MLA projection against float64, against transformers' attention, and through SGLang's calls."""

import copy

import oracle
import pytest
import torch
from oracle import randn

import interfuse as fuse
from interfuse.bench import mla as bench
from interfuse.bench.mla import Sizes
from interfuse.interop import sglang
from interfuse.nn import MLAProjection
from interfuse.ops.linear import input_format

BF16 = torch.bfloat16
EVEN, ODD = Sizes(256, 128, 64, 3, 32, 16), Sizes(203, 141, 37, 2, 19, 6)


def parts(sizes, dtype=BF16):
    hidden, q_rank, kv_rank, heads, plain, rotary = sizes
    shapes = (q_rank, hidden), (kv_rank + rotary, hidden), (heads * (plain + rotary), q_rank), (heads, kv_rank, plain)
    q_a, kv_a, q_b, w_kc = ((randn(*shape) / shape[-1] ** 0.5).to(dtype) for shape in shapes)
    return (q_a, kv_a), q_b, w_kc, randn(q_rank, dtype=dtype), randn(kv_rank, dtype=dtype)


def inputs(sizes, tokens, dtype=BF16):
    return (
        randn(tokens, sizes.hidden, dtype=dtype),
        torch.randint(50, (tokens,)),
        fuse.RopeTable.build(50, sizes.rotary),
    )


def exact(module, x, positions, table, rounds=False):
    """In float64. With `rounds`, each stage's result is rounded and quantized as the format prescribes."""

    def stage(value):
        return value.to(x.dtype).double() if rounds else value

    def project(value, weight):
        if isinstance(weight, fuse.Quantized):
            meets = weight.format == "int8" and input_format("int8", weight.shape, x.device, x.dtype)
            if rounds and meets:
                value = fuse.quantize(value.to(x.dtype), "int8").dequantize(torch.float32).double()
            weight = weight.dequantize(x.dtype if rounds and not meets else torch.float32)
        return stage(value @ weight.double().T)

    (heads, rank, plain), cos, sin = module.w_kc.shape, table.cos[positions, None], table.sin[positions, None]
    q, kv, k_rotary = project(x.double(), module.qkv_a_proj.weight).split(
        [len(module.q_norm), rank, 2 * cos.shape[-1]], 1
    )
    q, kv = (stage(oracle.adaln(t, norm="rms", weight=w)) for t, w in ((q, module.q_norm), (kv, module.kv_norm)))
    q = project(q, module.q_b_proj.weight).unflatten(1, (heads, -1))
    absorbed = torch.einsum("thn,hrn->thr", q[..., :plain], module.w_kc.double())
    q = torch.cat((absorbed, oracle.rope(q[..., plain:], cos, sin)), -1)
    return stage(q), stage(torch.cat((kv[:, None], oracle.rope(k_rotary[:, None], cos, sin)), -1))


def assert_as_close_as_the_format_allows(module, arguments):
    q, k, v = module(*arguments)
    assert q.dtype == k.dtype == arguments[0].dtype and v.data_ptr() == k.data_ptr()
    assert torch.equal(v, k[..., : len(module.kv_norm)])
    for ours, want, staged in zip((q, k), exact(module, *arguments), exact(module, *arguments, True), strict=True):
        error, allowed = (ours - want).abs(), (staged - want).abs() + 2e-6 * want.abs().max()
        assert ours.shape == want.shape and error.max() <= 2 * allowed.max() and error.mean() <= 1.25 * allowed.mean()


@pytest.mark.parametrize(
    ("dtype", "format"),
    [(BF16, None), (torch.float16, None), (torch.float32, None), (BF16, "int8"), (BF16, "fp8_block")],
)
@pytest.mark.parametrize(("sizes", "tokens"), [(EVEN, 1), (EVEN, 21), (ODD, 3)])
def test_against_float64(dtype, format, sizes, tokens, backend):
    module = MLAProjection(*parts(sizes, dtype), quantize=format)
    assert_as_close_as_the_format_allows(module, inputs(sizes, tokens, dtype))


def test_no_tokens_and_strided_tokens(backend):
    module, (x, positions, table) = MLAProjection(*parts(EVEN)), inputs(EVEN, 6)
    assert [t.shape for t in module(x[:0], positions[:0], table)] == [(0, 3, 80), (0, 1, 80), (0, 1, 64)]
    assert_as_close_as_the_format_allows(module, (x.T.contiguous().T[::2], positions.int()[::2], table.to(BF16)))


@torch.no_grad()
def test_scores_match_the_attention_of_transformers(backend):
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as stock

    config = stock.DeepseekV3Config(
        hidden_size=96, q_lora_rank=48, kv_lora_rank=32, num_attention_heads=4, num_key_value_heads=4,
        qk_nope_head_dim=24, qk_rope_head_dim=8, v_head_dim=20, attn_implementation="eager",
    )  # fmt: skip
    layer, x, positions = stock.DeepseekV3Attention(config, 0), randn(1, 7, 96), torch.randperm(40)[:7]
    for weight in layer.parameters():
        weight.normal_(std=0.2 if weight.dim() == 2 else 1)
    cos, sin = stock.DeepseekV3RotaryEmbedding(config)(x, torch.arange(40)[None])
    _, expected = layer(x, (cos[:, positions], sin[:, positions]), None)
    module = MLAProjection.from_state_dict(layer.state_dict(prefix="attn."), 4, prefix="attn.")
    q, k, _ = module(x[0], positions, fuse.RopeTable.from_repeated(cos[0], sin[0], "half"))
    scores = (torch.einsum("thc,sc->hts", q, k[:, 0]) * layer.scaling).softmax(-1)
    assert expected.max() > 0.9
    torch.testing.assert_close(scores, expected[0], rtol=0, atol=2e-5)


def checkpoint_layer(mode):
    """Ranks that are not whole blocks, so that stacking has to keep each weight's own scales."""
    shapes = {"q_a_proj": (160, 256), "kv_a_proj_with_mqa": (144, 256), "q_b_proj": (96, 160), "kv_b_proj": (144, 128)}
    tensors, plain = {"q_a_layernorm.weight": randn(160).to(BF16), "kv_a_layernorm.weight": randn(128).to(BF16)}, {}
    for name, shape in shapes.items():
        plain[f"{name}.weight"] = randn(*shape) * torch.linspace(0.02, 0.2, shape[0])[:, None]
        suffix = "weight_scale_inv" if mode == "fp8" else "weight_scale"
        tensors[f"{name}.weight"], tensors[f"{name}.{suffix}"] = bench._stored(plain[f"{name}.weight"], mode)
    return tensors, tensors | {key: weight.to(BF16) for key, weight in plain.items()}


@pytest.mark.parametrize(("mode", "tolerance"), [("fp8", 0.06), ("int8", 0.025)])
def test_a_quantized_checkpoint(mode, tolerance, device):
    with device:
        quantized, plain = (MLAProjection.from_state_dict(tensors, 2) for tensors in checkpoint_layer(mode))
        arguments = inputs(Sizes(hidden=256, rotary=16), 5)
    assert quantized.qkv_a_proj.format.startswith(mode) and quantized.w_kc.shape == (2, 128, 32)
    for ours, want in zip(quantized(*arguments)[:2], exact(plain, *arguments), strict=True):
        assert (ours - want).norm() < tolerance * want.norm()


@pytest.mark.parametrize("format", [None, "int8", "fp8_block"])
def test_copies_casts_files_and_compiling(format, device, tmp_path):
    with device:
        module, other = (MLAProjection(*parts(EVEN), quantize=format) for _ in range(2))
        arguments = inputs(EVEN, 3)
    fuse.save_checkpoint(module, tmp_path / "mla.safetensors")
    fuse.load_checkpoint(other, tmp_path / "mla.safetensors")
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for twin in (other.to(device), copy.deepcopy(module).float().to(BF16), compiled):
        assert all(map(torch.equal, twin(*arguments), module(*arguments)))


def test_compiles_for_any_number_of_tokens():
    module = MLAProjection(*parts(EVEN), quantize="fp8_block")
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for arguments in (inputs(EVEN, 3), inputs(EVEN, 7)):
        assert all(map(torch.equal, compiled(*arguments), module(*arguments)))


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "int8", "fp8_block"])
def test_replays_in_a_cuda_graph(format, backend):
    module, arguments, graph = MLAProjection(*parts(EVEN), quantize=format), inputs(EVEN, 5), torch.cuda.CUDAGraph()
    module(*arguments)
    with torch.cuda.graph(graph):
        outputs = module(*arguments)
    arguments[0].normal_()
    graph.replay()
    assert all(map(torch.equal, outputs, module(*arguments)))


@pytest.mark.parametrize("bad", [50, -1])
def test_a_bad_position(bad, backend, device):
    module, (x, positions, table) = MLAProjection(*parts(EVEN)), inputs(EVEN, 3)
    positions[1] = bad
    if device.type == "cpu" and backend != "triton":
        with pytest.raises(IndexError, match=rf"positions must lie in \[0, 50\), got {bad}"):
            module(x, positions, table)
        return
    for out in module(x, positions, table)[:2]:
        assert out[1, :, 64:].isnan().all() and out[::2].isfinite().all()


BAD_CALLS = {
    r"x must be \[tokens, hidden\], got \(1, 3, 256\)": lambda m, x, p, t: m(x[None], p, t),
    r"the stacked weight must have shape \(208, 255\)": lambda m, x, p, t: m(x[:, 1:], p, t),
    "w_kc must have one of the dtypes float16": lambda m, x, p, t: m(x.half(), p, t),
    "positions must have one of the dtypes": lambda m, x, p, t: m(x, p.float(), t),
    "positions must have one entry per token": lambda m, x, p, t: m(x, p[1:], t),
    "table must be a RopeTable": lambda m, x, p, t: m(x, p, t.cos),
    "8 for the table": lambda m, x, p, t: m(x, p, fuse.RopeTable.build(50, 8)),
    "quantize must be one of 'int8', 'fp8_block'": lambda *_: MLAProjection(*parts(EVEN), quantize="nvfp4"),
    "q_a and kv_a must agree": lambda *_: MLAProjection((randn(4, 8), randn(4, 9)), *parts(EVEN)[1:]),
    "attn.q_a_layernorm.weight is missing": lambda *_: MLAProjection.from_state_dict({}, 2, prefix="attn."),
    "heads must divide": lambda *_: MLAProjection.from_state_dict(checkpoint_layer("fp8")[0], 5),
    "6 heads do not fit": lambda *_: MLAProjection.from_state_dict(checkpoint_layer("fp8")[0], 6),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments(message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        BAD_CALLS[message](MLAProjection(*parts(EVEN)), *inputs(EVEN, 3))


def sglang_call(weights, mode, x, positions, table, stacked, pack=sglang.convert_weight_packed, is_vnni=True):
    (first, scales), (q_b, q_b_scales) = weights.qkv_a, weights.q_b
    if mode == "int8":
        scales, q_b_scales = scales.flatten(), q_b_scales.flatten()
    cache, rank = torch.cat((table.cos, table.sin), -1), len(weights.q_norm)
    shared = pack(weights.w_kc), *weights[3:], positions, cache, 1e-6, mode == "int8", mode == "fp8"
    layout = is_vnni, [128, 128] if mode == "fp8" else None
    if stacked:
        ranks = rank, len(weights.kv_norm), cache.shape[1]
        return sglang.qkv_proj_with_rope_fused_weight(
            x, pack(first), pack(q_b), *shared, scales, q_b_scales, *layout, *ranks
        )
    cut = rank // 128 if mode == "fp8" else rank
    q_a_scales, kv_a_scales = (None, None) if scales is None else (scales[:cut], scales[cut:])
    return sglang.qkv_proj_with_rope(
        x, pack(first[:rank]), pack(q_b), pack(first[rank:]), *shared, q_a_scales, q_b_scales, kv_a_scales, *layout
    )


@pytest.mark.parametrize("mode", bench.MODES)
@pytest.mark.parametrize("stacked", [False, True])
def test_sglang(mode, stacked, backend):
    weights, arguments = bench.draw(EVEN._replace(kv_rank=128), mode), inputs(EVEN, 2)
    expected = bench.projection(weights)(*arguments)
    for options in ({}, {"pack": torch.clone, "is_vnni": False}):
        for ours, want in zip(sglang_call(weights, mode, *arguments, stacked, **options), expected, strict=True):
            torch.testing.assert_close(ours, want, rtol=0.01, atol=0.02)


def test_sglang_refuses_what_it_did_not_pack():
    weights, arguments = bench.draw(EVEN, "bf16"), inputs(EVEN, 2)
    with pytest.raises(ValueError, match="packed for another CPU"):
        sglang_call(weights, "bf16", *arguments, stacked=True, pack=torch.clone)
    with torch.no_grad():
        q, _, _ = sglang_call(
            weights, "bf16", *arguments, True, lambda w: torch.nn.Parameter(sglang.convert_weight_packed(w))
        )
    assert torch.equal(q, bench.projection(weights)(*arguments)[0])


@pytest.mark.parametrize("mode", bench.MODES)
def test_the_benchmark_is_as_accurate_as_eager(mode, device, monkeypatch):
    monkeypatch.setattr("interfuse.bench.turns.ROUNDS", 1)
    found = bench.run("mla", EVEN, mode, 40, device, accuracy=True, skip=["torch.compile"]).contenders
    assert all(one.seconds > 0 for one in found.values())
    assert found["interfuse"].mean_error <= 1.02 * found["eager"].mean_error < 0.03
