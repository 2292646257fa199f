"""SmolLM2's perplexity on a page of text, on the CPU. `python tests/perplexity.py` prints it for every format."""

from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest import mock

import torch

import interfuse as fuse
from interfuse.backends import scaled

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
@torch.inference_mode()
def of_smollm(format=None, activations=False):
    """In fp32. With `activations`, they are quantized too, as a GPU that multiplies the format would have them."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(MODEL)(Path(__file__).with_name("page.txt").read_text(), return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    fuse.accelerate(model, quantize=format)
    with ExitStack() as stack:
        if activations:
            stack.enter_context(mock.patch.object(scaled, "multiplies_natively", lambda *call: True))
        return model(tokens.input_ids, labels=tokens.input_ids).loss.exp().item()


if __name__ == "__main__":
    print(f"not quantized: {of_smollm():.2f}")
    for format in ("fp8", "fp8_tensor", "fp8_block", "int8", "int8_convrot", "mxfp8", "nvfp4"):
        rises = [f"{of_smollm(format, activations) / of_smollm() - 1:+.1%}" for activations in (False, True)]
        print(f"{format}: weights {rises[0]}, weights and activations {rises[1]}", flush=True)
