"""A block's first call is rehearsed only where nothing can tell."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import interfuse as fuse
from interfuse.adapters import first_call
from interfuse.adapters.samples import MODELS, build, predict


class Observer(nn.Linear):
    pass


def replace_processor(block):
    block.attn.processor = type("Counting", (type(block.attn.processor),), {})()


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.attn.to_q.register_forward_hook(print),
        lambda block: setattr(block.attn.to_k, "forward", print),
        lambda block: setattr(block.attn, "to_v", Observer(3, 3).eval()),
        replace_processor,
        lambda block: block.ff.compile(),
        nn.Module.train,
    ],
)
def test_whatever_could_count_calls_prevents_a_rehearsal(change):
    model, _ = build("flux")
    fuse.accelerate(model)
    block, arguments = model.transformer_blocks[0], [torch.ones(1), None, 3]
    assert first_call.would_go_unnoticed(block, arguments)
    assert not first_call.would_go_unnoticed(block, [*arguments, object()])  # such as a cache
    change(block)
    assert not first_call.would_go_unnoticed(block, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_rehearsal_leaves_no_trace(name, device, monkeypatch):
    calls, attention = [], F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *x, **named: calls.append(0) or attention(*x, **named)
    )
    model, inputs = build(name, device, torch.bfloat16)
    fuse.accelerate(model)
    calls.clear()
    first, count = predict(model, inputs), len(calls)
    assert torch.equal(first, predict(model, inputs)) and len(calls) == 2 * count
