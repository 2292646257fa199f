"""Other libraries' calls, against float64 and against comfy-kitchen itself."""

import oracle
import pytest
import torch
from oracle import assert_rounded, randn

from interfuse.interop import comfy_kitchen as ours
from interfuse.interop import flashinfer

comfy_kitchen = pytest.importorskip("comfy_kitchen")

ROPE_CALLS = [
    f"{stem}{pairing}{one}{in_place}"
    for stem in ("apply_rope", "rms_rope")
    for pairing in ("", "_split_half")
    for one in ("", "1")
    for in_place in ("", "_")
]
# q, k and the leading axes of the table
LAYOUTS = {
    "BHND": ((2, 3, 5, 16), (2, 3, 5, 16), (1, 1, 5)),
    "BNHD": ((2, 5, 3, 16), (2, 5, 3, 16), (2, 5, 1)),
    "grouped BHND": ((2, 6, 5, 16), (2, 2, 5, 16), (2, 1, 5)),
    "grouped BNHD": ((1, 5, 6, 16), (1, 5, 2, 16), (1, 5, 1)),
    "one token": ((2, 6, 1, 16), (2, 2, 1, 16), (1, 1, 1)),
    "a table per head": ((2, 3, 5, 16), (2, 3, 5, 16), (1, 3, 5)),
    "k of another batch": ((2, 3, 5, 16), (1, 3, 5, 16), (1, 1, 5)),
    "a short table": ((2, 3, 5, 16), (2, 3, 5, 16), (5,)),
    "no heads": ((2, 5, 16), (2, 5, 16), (2, 5)),
}


def rope_arguments(name, layout):
    q_shape, k_shape, table = LAYOUTS[layout]
    xs = [randn(*q_shape)] if "1" in name else [randn(*q_shape), randn(*k_shape)]
    return [*xs, randn(*table, 8, 2, 2), *([*(randn(16) for _ in xs), 0.1] if "rms" in name else [])]


def eager(name, *arguments, **options):
    with comfy_kitchen.use_backend("eager"):
        return getattr(comfy_kitchen, name)(*(a.clone() if torch.is_tensor(a) else a for a in arguments), **options)


CASES = [(name, "BHND") for name in ROPE_CALLS] + [("rms_rope_split_half", layout) for layout in list(LAYOUTS)[1:-2]]
CASES += [(name, layout) for name in ("apply_rope_", "apply_rope_split_half") for layout in list(LAYOUTS)[1:]]


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_rope_agrees_with_comfy_kitchen(name, layout, backend):
    arguments = rope_arguments(name, layout)
    expected, before = eager(name, *arguments), arguments[0].clone()
    actual = getattr(ours, name)(*arguments)
    torch.testing.assert_close(actual, expected)
    first = actual if "1" in name else actual[0]
    assert first is arguments[0] if name.endswith("_") else torch.equal(arguments[0], before)


def test_rope_corners_agree_with_comfy_kitchen(backend):
    q, k, _ = randn(2, 5, 3, 3, 16).permute(2, 0, 3, 1, 4)  # slices of one projection, as ComfyUI passes them
    weight, long, narrow = randn(16), randn(1, 1, 9, 8, 2, 2), randn(1, 1, 5, 6, 2, 2)
    for name, arguments, options in (
        ("apply_rope", (q, k[:, :, :3], long), {}),
        ("rms_rope_split_half", (q, k, narrow, weight), {"rot_dim": 12}),
        ("rms_rope_", (q, k, long[:, :, :5], weight), {}),
    ):
        expected = eager(name, *arguments, **options)
        torch.testing.assert_close(getattr(ours, name)(*arguments, **options), expected)
    with pytest.raises(ValueError, match="one 2x2 matrix for each pair"):
        ours.apply_rope(q, k, narrow)


def test_adaln_agrees_with_comfy_kitchen(backend):
    x, (scale, shift) = randn(5, 2, 24, mean=1).transpose(0, 1), randn(2, 2, 1, 24)
    for name, arguments in (
        ("adaln", (x, scale, shift, 0.1)),
        ("rms_adaln", (x, scale, shift)),
        ("rms_gated_residual", (x, scale[0, 0], 2 * x, shift)),
    ):
        torch.testing.assert_close(getattr(ours, name)(*arguments), eager(name, *arguments))
    assert ours.adaln(x, scale, shift).stride() == x.stride()


@pytest.mark.parametrize("split", [0, 3, 7])
@pytest.mark.parametrize("samples", [1, 2])
def test_segmented_calls(split, samples, backend):
    x, branch = randn(2, 2, 7, 40, dtype=torch.bfloat16)
    (scale, shift), weight, rows = randn(2, samples, 80).chunk(2, -1), randn(40), [(0, split, 0), (split, 7, 1)]
    assert_rounded(ours.adaln_segmented(x, scale, shift, split), oracle.adaln(x, scale, shift, rows=rows))
    expected = oracle.adaln(x, scale, shift, "rms", weight, None, 1.0, 0.1, rows)
    assert_rounded(ours.adaln_segmented(x, scale, shift, split, 0.1, weight, 1.0), expected)
    assert_rounded(
        ours.gated_residual_segmented(x, branch, scale, split), oracle.gated_residual(x, branch, scale, rows)
    )
    with pytest.raises(ValueError, match=r"split lie in \[0, L\]"):
        ours.gated_residual_segmented(x, branch, scale, 8)


@pytest.fixture
def registered():
    priority = comfy_kitchen.registry.selection_state()[0]
    ours.register()
    ours.register()
    assert comfy_kitchen.registry.selection_state()[0] == ("interfuse", *priority)
    yield
    comfy_kitchen.set_backend_priority(priority)


def test_registered_calls_reach_our_kernels(registered, device, monkeypatch):
    from interfuse.ops import adaln, rope

    calls = []
    for op in (rope.OP, adaln._OP):
        monkeypatch.setattr(op, "run", lambda *call, run=op.run: calls.append(call) or run(*call))
    with device:
        x, scale = randn(2, 5, 16), randn(16)
        cases = [(name, rope_arguments(name, "BHND")) for name in ROPE_CALLS]
    cases += [("adaln", (x, scale, scale)), ("rms_adaln", (x, scale, scale)), ("rms_gated_residual", (x, scale, x, x))]
    for number, (name, arguments) in enumerate(cases, 1):
        expected = eager(name, *arguments)
        torch.testing.assert_close(getattr(comfy_kitchen, name)(*arguments), expected)
        assert len(calls) == number


def test_registered_leaves_other_calls_to_comfy_kitchen(registered):
    x, table = randn(2, 2, 3, 5, 16), randn(5, 8, 2, 2)
    for name, arguments in (("apply_rope1", (x, table)), ("adaln", (x[0, 0, 0], x[0], x[1]))):
        assert torch.equal(getattr(comfy_kitchen, name)(*arguments), eager(name, *arguments))


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("rotary", [32, 16])
def test_flashinfer_calls(is_neox, rotary, backend):
    for _ in range(3):  # the later calls find a plan, and have other addresses
        packed, cache, positions = randn(5, 8 * 32, dtype=torch.bfloat16), randn(9, rotary), torch.randint(9, (5,))
        query, key, value = packed.split([4 * 32, 2 * 32, 2 * 32], 1)
        cos, sin = cache[positions, None].chunk(2, -1)
        pairing, kept = "half" if is_neox else "interleaved", value.clone()
        expected = [oracle.rope(x.view(5, -1, 32), cos, sin, pairing).flatten(1) for x in (query, key)]
        outputs = flashinfer.apply_rope_with_cos_sin_cache(positions, query, key, 32, cache, is_neox)
        assert flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, query, key, 32, cache, is_neox) is None
        for actual, exact in zip((*outputs, query, key), expected * 2, strict=True):
            assert_rounded(actual, exact, torch.bfloat16)
        assert torch.equal(value, kept)


def test_flashinfer_calls_compile_and_check_their_arguments(device):
    with device:
        query, cache, positions = randn(5, 2, 16), randn(9, 16), torch.arange(5)
    call = flashinfer.apply_rope_with_cos_sin_cache
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(positions, query, query, 16, cache), call(positions, query, query, 16, cache))
    with pytest.raises(ValueError, match=r"key must be \[N, H \* 16\]"):
        call(positions, query, query.flatten(1)[:, :20], 16, cache)
    with pytest.raises(ValueError, match="positions must have one entry per token"):
        call(positions[:4], query, query, 16, cache)
