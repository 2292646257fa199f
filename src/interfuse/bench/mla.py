"""The MLA benchmark: DeepSeek-R1's projection beside PyTorch's routes for each format."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import interfuse as fuse
from interfuse import backends
from interfuse.bench import formulas
from interfuse.bench.cpu_ceilings import ceilings
from interfuse.bench.results import CEILING, COMPILED, EAGER, OURS, Measurement, Result
from interfuse.bench.timing import Call, device_time, input_sets
from interfuse.bench.turns import interleaved_times

BF16, EPS, BLOCK, POSITIONS = torch.bfloat16, 1e-6, 128, 4096
ROTATED_FLOPS = 2e10  # beyond which a CPU reads the weights again for each run of tokens anyway
TOKENS = (1, 4, 16, 128, 2048)
FROZEN = f"{COMPILED}, max-autotune and freezing"
MODES = ("bf16", "int8", "fp8")


class Sizes(NamedTuple):
    hidden: int = 7168
    q_rank: int = 1536
    kv_rank: int = 512
    heads: int = 22
    plain: int = 128
    rotary: int = 64


class Weights(NamedTuple):
    """As a checkpoint holds them. Each matrix comes with its scales, or with None."""

    qkv_a: tuple[Tensor, Any]
    q_b: tuple[Tensor, Any]
    w_kc: Tensor
    q_norm: Tensor
    kv_norm: Tensor

    @property
    def matrices(self) -> list[Tensor]:
        return [self.qkv_a[0], self.q_b[0], self.w_kc]


Bind = Callable[[Sequence[Weights]], list[Call]]


def _stored(weight: Tensor, mode: str) -> tuple[Tensor, Any]:
    if mode != "fp8":
        return formulas.quantize_rows(weight, mode) if mode == "int8" else (weight.to(BF16), None)
    rows, depth = weight.shape
    blocks = F.pad(weight, (0, -depth % BLOCK, 0, -rows % BLOCK)).unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).flatten(2).flatten(0, 1)[:rows, :depth]
    return codes.to(torch.float8_e4m3fn).contiguous(), scales[:, 0, :, 0]


def draw(sizes: Sizes, mode: str) -> Weights:
    """On the default device."""
    hidden, q_rank, kv_rank, heads, plain, rotary = sizes
    qkv_a = torch.randn(q_rank + kv_rank + rotary, hidden) / hidden**0.5
    q_b, w_kc = torch.randn(heads * (plain + rotary), q_rank) / q_rank**0.5, torch.randn(heads, kv_rank, plain)
    norms = [(1 + 0.2 * torch.randn(rank)).to(BF16) for rank in (q_rank, kv_rank)]
    return Weights(_stored(qkv_a, mode), _stored(q_b, mode), (w_kc / plain**0.5).to(BF16), *norms)


def _expanded(x: Tensor, codes: Tensor, scales: Tensor | None) -> Tensor:
    """With the weight in the dtype of x."""
    if scales is None:
        return F.linear(x, codes.to(x.dtype))
    wide = torch.promote_types(x.dtype, torch.float32)
    if codes.dtype != torch.int8:
        scales = scales.repeat_interleave(BLOCK, 0)[: len(codes)]
    blocks = codes.unflatten(1, (scales.shape[1], -1)).to(wide) * scales[..., None]
    return F.linear(x, blocks.flatten(1).to(x.dtype))


def _int_mm(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    x_codes, x_scales = formulas.quantize_rows(x, "int8")
    if x.is_cuda and len(x) < 32:  # cuBLAS refuses so few rows
        x_codes = F.pad(x_codes, (0, 0, 0, 32 - len(x)))
    return (torch._int_mm(x_codes, codes.T)[: len(x)] * x_scales * scales.T).to(x.dtype)


def _int8pack_mm(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return torch._weight_int8pack_mm(x.contiguous(), codes, scales[:, 0].to(x.dtype))


def formula(matmul: Any, weights: Weights, x: Tensor, positions: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """q and k, as model code computes them."""
    heads, rank, plain = weights.w_kc.shape
    cos, sin = cache[positions, None].chunk(2, -1)
    q, kv, k_rotary = matmul(x, *weights.qkv_a).split([len(weights.q_norm), rank, cache.shape[1]], -1)
    q = matmul(F.rms_norm(q, q.shape[1:], weights.q_norm.to(x.dtype), EPS), *weights.q_b).unflatten(1, (heads, -1))
    absorbed = torch.bmm(q[..., :plain].transpose(0, 1), weights.w_kc.to(x.dtype).mT).transpose(0, 1)
    kv = F.rms_norm(kv, (rank,), weights.kv_norm.to(x.dtype), EPS)
    q_rotary, k_rotary = (formulas.rotate(t, cos, sin, "interleaved") for t in (q[..., plain:], k_rotary[:, None]))
    return torch.cat((absorbed, q_rotary), -1), torch.cat((kv[:, None], k_rotary), -1)


def projection(weights: Weights) -> fuse.nn.MLAProjection:
    def held(codes: Tensor, scales: Any) -> Any:
        if scales is None:
            return codes
        if codes.dtype == torch.int8:
            return fuse.Quantized("int8", codes.shape, BF16, codes, scales)
        by_row = scales.repeat_interleave(BLOCK, 0)[: len(codes)]
        return fuse.Quantized("fp8_block", codes.shape, BF16, codes.view(torch.uint8), by_row)

    return fuse.nn.MLAProjection(held(*weights.qkv_a), held(*weights.q_b), *weights[2:], eps=EPS)


class _Constants(nn.Module):
    """Every copy of the weights in one graph, since freezing compiles them into it."""

    def __init__(self, matmul: Any, copies: Sequence[Weights]) -> None:
        super().__init__()
        self.matmul, self.scaled = matmul, copies[0].q_b[1] is not None
        held = ([t for t in tree_leaves(weights) if t is not None] for weights in copies)
        self.copies = nn.ModuleList(nn.ParameterList(nn.Parameter(t, False) for t in own) for own in held)

    def forward(self, x: Tensor, *inputs: Tensor) -> list[tuple[Tensor, Tensor]]:
        results = []
        for own in self.copies:
            t = list(own)  # type: ignore[call-overload]
            matrices = ((t[0], t[1]), (t[2], t[3])) if self.scaled else ((t[0], None), (t[1], None))
            results.append(formula(self.matmul, Weights(*matrices, *t[-3:]), x, *inputs))
        return results


def _frozen(matmul: Any, inputs: Sequence[Tensor], copies: Sequence[Weights]) -> list[Call]:
    options: Any = {"max_autotune": True, "freezing": True}
    with torch._inductor.config.patch(options):  # tracing has to know of freezing too
        call = partial(torch.compile(_Constants(matmul, copies).eval(), fullgraph=True, dynamic=False), *inputs)
        call()
    return [lambda: call()[0]]


def _contenders(mode: str, x: Tensor, positions: Tensor, cache: Tensor) -> dict[str, Bind]:
    table, inputs = fuse.RopeTable.from_cache(cache), (x, positions, cache)

    def each(function: Any, matmul: Any) -> Bind:
        return lambda copies: [partial(function, matmul, weights, *inputs) for weights in copies]

    def in_fp32(copies: Sequence[Weights]) -> list[Call]:
        wide = tree_map_only(Tensor, Tensor.float, (copies, x))
        return [partial(formula, _expanded, weights, wide[1], positions, cache) for weights in wide[0]]

    matmuls = {"": _int_mm if mode == "int8" else _expanded}
    if mode == "int8" and x.is_cpu:
        matmuls[", _weight_int8pack_mm"] = _int8pack_mm
    contenders: dict[str, Bind] = {OURS: lambda copies: [partial(projection(w), x, positions, table) for w in copies]}
    for label, matmul in matmuls.items():
        contenders[EAGER + label] = each(formula, matmul)
        contenders[COMPILED + label] = each(torch.compile(formula, fullgraph=True, dynamic=False), matmul)
        if x.is_cpu:
            contenders[FROZEN + label] = partial(_frozen, matmul, inputs)
    if mode == "bf16" and x.is_cpu:  # twice the memory, but the BLAS is faster where the CPU has no bf16
        contenders[f"{EAGER}, fp32"] = in_fp32
    return contenders


def _errors(outputs: Any, exact: tuple[Tensor, ...]) -> dict[str, float]:
    errors = torch.cat([(out - want).abs().flatten() for out, want in zip(outputs[:2], exact, strict=True)])
    return {"max_error": errors.max().item(), "mean_error": errors.mean().item()}


@torch.no_grad()
def run(
    name: str, sizes: Sizes, mode: str, tokens: int, device: torch.device, accuracy: bool, skip: Collection[str]
) -> Result:
    torch.manual_seed(0)
    torch.compiler.reset()
    with device:
        weights, table = draw(sizes, mode), fuse.RopeTable.build(POSITIONS, sizes.rotary)
        x, positions = torch.randn(tokens, sizes.hidden, dtype=BF16), torch.randint(POSITIONS, (tokens,))
    cache = torch.cat((table.cos, table.sin), -1)
    size, flops = sum(m.nbytes for m in weights.matrices), 2 * tokens * sum(m.numel() for m in weights.matrices)
    count = input_sets(size, device) if flops < ROTATED_FLOPS or device.type != "cpu" else 1
    copies = [weights, *(tree_map_only(Tensor, torch.clone, weights) for _ in range(count - 1))]
    exact = formula(_expanded, weights, x.double(), positions, cache.double()) if accuracy else None

    result = Result(name, size, flops)
    calls: dict[str, Sequence[Call]] = {}
    for contender, bind in _contenders(mode, x, positions, cache).items():
        if contender.partition(",")[0] in skip:
            continue
        try:
            bound = bind(copies)
            outputs = bound[0]()
        except Exception as error:
            if contender == OURS:
                raise
            result.contenders[contender] = Measurement(failure=f"{type(error).__name__}: {error}"[:300])
            continue
        calls[contender] = bound
        result.contenders[contender] = Measurement(**({} if exact is None else _errors(outputs, exact)))  # type: ignore[arg-type]
    if device.type == "cpu" and backends.choose(device) == "cpu" and CEILING not in skip:
        calls |= ceilings(size, input_sets(size, device), flops)
    times = interleaved_times(calls) if device.type == "cpu" else {c: device_time(calls[c], device) for c in calls}
    for contender, seconds in times.items():
        result.contenders.setdefault(contender, Measurement()).seconds = seconds / (count if FROZEN in contender else 1)
    return result


def jobs(
    device: torch.device, shrink: int, accuracy: bool, skip: Collection[str]
) -> Iterator[tuple[str, Callable[[], Result]]]:
    """`shrink` divides the hidden size and the number of heads."""
    sizes = Sizes(hidden=max(Sizes().hidden // shrink // BLOCK, 1) * BLOCK, heads=max(Sizes().heads // shrink, 1))
    for mode in MODES:
        for tokens in TOKENS:
            name = f"mla {mode}, {tokens} x {sizes.hidden}"
            yield name, partial(run, name, sizes, mode, tokens, device, accuracy, skip)
