"""The standalone block against diffusers' block."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import randn
from safetensors.torch import save_file
from test_checkpoints import original_h3
from test_features import lora

import interfuse as fuse
from interfuse.adapters.samples import HEAD_DIM, HEADS, build, distance, predict
from interfuse.formats import FORMATS
from interfuse.nn import DiTBlock, sharding

SIZES = (80, HEADS, HEAD_DIM, 160, 40)
SEGMENTS = [(9, 21, 4), (0, 2, 1), (2, 9, 5)]


@pytest.fixture
def case(device):
    """A stock block, its output, and our block's arguments for the same."""
    stock = build("minimax_h3", device)[0].transformer_blocks[1]
    with device:
        x, temb, table = randn(2, 21, 80), randn(2, 40), fuse.RopeTable.build(21, 24)
        index = torch.tensor([1] * 2 + [5] * 7 + [4] * 12)
    return stock, stock(x, temb, index, (table.cos.repeat(1, 2), table.sin.repeat(1, 2))), (x, temb, index, table)


def like(stock, **options):
    block = DiTBlock(*SIZES, device=stock.norm1.weight.device, **options)
    block.load_state_dict(stock.state_dict())
    return block


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("segments", "mlp_tokens"), [(False, None), (True, 8), (False, 20)])
def test_matches_diffusers(segments, mlp_tokens, case, backend):
    stock, expected, (x, temb, index, table) = case
    before, block = x.clone(), like(stock, mlp_tokens=mlp_tokens)
    assert_same(block(x, temb, SEGMENTS if segments else index, table), expected)
    assert torch.equal(x, before)


def test_no_batch_axis_a_longer_table_and_another_attention(case):
    stock, expected, (x, temb, index, _) = case
    table, shapes = fuse.RopeTable.build(64, 24, device=x.device), []
    block = like(stock, attention=lambda q, k, v: shapes.append(q.shape) or fuse.attention(q, k, v))
    assert_same(block(x[1], temb, index, table), expected[1])
    assert shapes == [(1, 21, HEADS, HEAD_DIM)]
    assert_same(like(stock, attention="8bit")(x, temb, index, table), expected)  # too short for 8 bits


@pytest.mark.parametrize("format", ["fp8", "int8_convrot", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantized_it_equals_the_accelerated_block(format, dtype, case):
    stock, expected, (x, temb, index, table) = case
    block, x = like(stock.to(dtype), dtype=dtype).quantize(format), x.to(dtype)
    fuse.accelerate(stock, quantize=format)
    out = block(x, temb, index, table)
    assert distance(out, stock(x, temb, index, (table.cos.repeat(1, 2), table.sin.repeat(1, 2)))) < 1e-6
    block.mlp_tokens = 5
    assert distance(block(x, temb, index, table), out) < 0.01 and 0 < distance(out, expected) < 0.1


@torch.no_grad()
def test_lora_and_compiling(case):
    stock, expected, (x, temb, index, table) = case
    block = like(stock, mlp_tokens=16)
    torch.compiler.reset()
    assert_same(torch.compile(block, fullgraph=True, backend="aot_eager")(x, temb, index, table), expected)
    lora(block, None)
    lora(stock, None)
    block.load_state_dict(stock.state_dict())
    changed = stock(x, temb, index, (table.cos.repeat(1, 2), table.sin.repeat(1, 2)))
    assert_same(block(x, temb, index, table), changed)
    assert distance(changed, expected) > 1e-2


@pytest.mark.parametrize("layout", ["diffusers", "stacked", "interleaved", "quantized"])
def test_loads_one_layer_of_a_checkpoint(layout, case, tmp_path, device):
    (model, _), (_, expected, arguments), path = build("minimax_h3"), case, tmp_path / "h3.safetensors"
    if layout == "quantized":
        expected = like(model.transformer_blocks[1]).quantize("fp8").to(device)(*arguments)
        fuse.accelerate(model, quantize="fp8")
    if layout in ("stacked", "interleaved"):
        save_file(original_h3(model, layout == "interleaved"), path)
    else:
        fuse.save_checkpoint(model, path)
    block, options = DiTBlock(*SIZES, device="meta"), {"qkv_layout": layout} if layout[0] in "si" else {}
    with pytest.raises(fuse.CheckpointError, match=r"blocks\.2\..* is missing"):
        fuse.load_checkpoint(block, path, layer=2, **options)
    fuse.load_checkpoint(block, path, layer=1, device=device, **options)
    assert_same(block(*arguments), expected)


@pytest.mark.parametrize("format", [None, *FORMATS])
def test_shards_hold_exactly_their_part_of_the_weight(format):
    layer = torch.nn.Linear(512, 264).requires_grad_(False)
    layer = fuse.nn.Linear.from_linear(layer, format) if format else layer

    def values(layer):
        return layer.weight.dequantize() if format else layer.weight

    rows = sharding.keep_rows(layer, 1, 3, halves=True)
    assert torch.equal(values(rows), values(layer).view(2, 3, 44, -1)[:, 1].flatten(0, 1))
    assert torch.equal(rows.bias, layer.bias.view(2, 3, 44)[:, 1].flatten())
    assert torch.equal(values(sharding.keep_columns(layer, 1, 2)), values(layer)[:, 256:])


def test_bad_arguments(case):
    stock, _, (x, temb, index, table) = case
    block = like(stock)
    for arguments, message in (
        ((x[:, :20], temb, index, table), r"x must be \[B, 21, 80\] for rows that cover 21 tokens"),
        ((x, temb[0], index, table), r"temb must be \[T, 40\]"),
        ((x, temb, None, table), "rows must be an index or segments"),
        ((x, temb, [(0, 5, 0), (6, 21, 0)], table), "must cover each token once"),
        ((x, temb, index, table.narrow(0, 20)), "at least 21 rows, got 20"),
    ):
        with pytest.raises(ValueError, match=message):
            block(*arguments)
    with pytest.raises(ValueError, match="already quantized"):
        block.quantize("fp8").quantize("int8")


@pytest.mark.parametrize("name", ["flux", "qwen_image", "wan", "z_image"])
def test_accelerate_sends_attention_to_8_bits_until_told_otherwise(name, monkeypatch, attention_at_any_size):
    from interfuse.ops import attention

    (model, inputs), calls = build(name), []
    expected, run = predict(model, inputs), attention._OP.run
    monkeypatch.setattr(attention._OP, "run", lambda *call: calls.append(call[1][0]) or run(*call))
    for change, used in (("8bit", True), (None, True), ("exact", False)):
        calls.clear()
        assert ("8-bit attention" in str(fuse.accelerate(model, attention=change))) == used
        assert_same(predict(model, inputs), expected)
        assert set(calls) == ({"8bit"} if used else set())
    assert "causal" in fuse.accelerate(build("llama")[0], attention="8bit").skipped["LlamaForCausalLM's attention"]


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_16_bit_attention_gives_way_to_whatever_was_chosen(name, monkeypatch):
    from diffusers.models.attention_dispatch import attention_backend
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from interfuse.adapters import diffusers_pieces

    (model, inputs), calls, stock = build(name), [], F.scaled_dot_product_attention
    expected = predict(model, inputs)
    fuse.accelerate(model)
    monkeypatch.setattr(diffusers_pieces, "pays", lambda precision, q, k: precision == "16bit")
    monkeypatch.setattr(diffusers_pieces, "attention", lambda *x, **options: calls.append(x) or fuse.attention(*x))

    def is_used():
        calls.clear()
        assert_same(predict(model, inputs), expected)
        return bool(calls)

    assert is_used()
    replaced = mock.patch.object(F, "scaled_dot_product_attention", partial(stock))
    for choice in (attention_backend("_native_math"), sdpa_kernel(SDPBackend.MATH), replaced):
        with choice:
            assert not is_used()
    fuse.accelerate(model, attention="exact")
    assert not is_used()


def test_16_bit_attention_compiles_whole(monkeypatch, device):
    from interfuse.adapters import diffusers_pieces
    from interfuse.ops import attention

    for module in (attention, diffusers_pieces):
        monkeypatch.setattr(module, "pays", lambda precision, q, k: True)
    (model, inputs), graphs = build("flux", device), []
    expected = predict(model, inputs)
    fuse.accelerate(model)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_same(predict(model, inputs), expected)
    assert graphs and all("interfuse.attention" in code for code in graphs)
