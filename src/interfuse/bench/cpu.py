"""The CPU's own benchmarks: the row kernels beside a copy, and a small language model as it generates."""

import copy
import ctypes
import platform
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch

import interfuse as fuse
from interfuse.bench import op_cases, ops
from interfuse.bench.op_cases import BF16, FP32, Case
from interfuse.bench.results import CEILING, EAGER, OURS, Measurement, Result
from interfuse.bench.timing import Call, input_sets
from interfuse.bench.turns import interleaved_times

CPU = torch.device("cpu")
PROMPT, NEW_TOKENS = 16, 32
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # options of glibc's malloc


def row_cases(shrink: int) -> Iterator[Case]:
    yield op_cases.rms_rope_case("BHND", (1, 24, 4352 // shrink, 128), "interleaved", FP32, matrices=False)
    yield op_cases.rms_rope_case("BNHD", (1, 4096 // shrink, 30, 128), "interleaved", FP32)
    yield op_cases.rms_rope_case("BNHD", (2, 3072 // shrink, 16, 128), "half", BF16)
    yield op_cases.rms_rope_case("BHND", (2, 32, 2498 // shrink, 64), "half", FP32)
    yield op_cases.adaln_case("adaln", 4096 // shrink, 3072, 1024 // shrink)
    yield op_cases.adaln_case("adaln", 2112 // shrink, 6144, 1024 // shrink, rms=True, offset=1.0)
    yield op_cases.adaln_case("residual_adaln", 4096 // shrink, 3072, 1024 // shrink)
    yield op_cases.adaln_case("residual_adaln", 2048 // shrink, 5376, None, rms=True)
    yield op_cases.activation_case("silu", 1024 // shrink, 14336, gated=True)


def _rotating(calls: Sequence[Call]) -> list[Call]:
    """Each call's result lives until its next turn, so that outputs rotate as the inputs do."""
    held: list[object] = [call() for call in calls]

    def replace(turn: int) -> None:
        held[turn] = None
        held[turn] = calls[turn]()

    return [partial(replace, turn) for turn in range(len(calls))]


def _result(name: str, bytes_moved: int | None, times: dict[str, float]) -> Result:
    return Result(name, bytes_moved, contenders={contender: Measurement(time) for contender, time in times.items()})


@torch.inference_mode()
def run_rows(case: Case, skip: Collection[str]) -> Result:
    if platform.libc_ver()[0] == "glibc":  # keep freed memory, or every contender's time would be that of page faults
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)
    torch.compiler.reset()
    sets = [case.draw() for _ in range(input_sets(case.bytes_moved, CPU))]
    binders = {name: bind for name, bind in ops._contenders(case, CPU).items() if not name.startswith(f"{OURS},")}
    calls = {
        name: _rotating([bind(inputs) for inputs in sets])
        for name, bind in binders.items()
        if name.partition(",")[0] not in skip
    }
    if CEILING in calls:  # on a CPU, memcpy can beat the multiplication
        calls["memcpy"] = [partial(torch.Tensor.copy_, *torch.ones(2, case.bytes_moved // 8)) for _ in sets]
    times = interleaved_times(calls)
    if CEILING in calls:
        times[CEILING] = min(times[CEILING], times.pop("memcpy"))
    return _result(case.name, case.bytes_moved, times)


def run_generation(name: str, layers: int, skip: Collection[str]) -> Result:
    """The time of a token after the prompt. The model is SmolLM2-135M with random weights."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=49152 * layers // 30, hidden_size=576, intermediate_size=1536, num_hidden_layers=layers,
        num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True,
    )  # fmt: skip
    stock, prompt = LlamaForCausalLM(config).to(BF16).eval(), torch.arange(3, 3 + PROMPT)[None]
    models: dict[str, Any] = {} if EAGER in skip else {EAGER: stock}
    for contender, format in ((OURS, None), (f"{OURS}, int8", "int8")):
        models[contender] = copy.deepcopy(stock)
        fuse.accelerate(models[contender], quantize=format)

    def generate(model: Any, count: int) -> list[Call]:
        call = partial(model.generate, prompt, min_new_tokens=count, max_new_tokens=count, pad_token_id=0)
        call()
        return [call]

    calls = {f"{n} {count}": generate(model, count) for n, model in models.items() for count in (1, 1 + NEW_TOKENS)}
    times = interleaved_times(calls)
    return _result(name, None, {n: (times[f"{n} {1 + NEW_TOKENS}"] - times[f"{n} 1"]) / NEW_TOKENS for n in models})


def jobs(shrink: int, skip: Collection[str]) -> Iterator[tuple[str, Callable[[], Result]]]:
    for case in row_cases(shrink):
        yield f"cpu: {case.name}", partial(run_rows, case, skip)
    layers = max(30 // shrink, 1)
    name = f"cpu: a token of SmolLM2, {layers} layers"
    yield name, partial(run_generation, name, layers, skip)
