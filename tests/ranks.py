"""One rank of the tests of parallelism: `python ranks.py JOB RANK RANKS FOLDER`. It prints the checks it passes."""

import copy
import itertools
import os
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import interfuse as fuse
from interfuse.adapters.samples import build, distance
from interfuse.ops import attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def mesh_of(ulysses, tp):
    return init_device_mesh(DEVICE, (ulysses, tp), mesh_dim_names=("ulysses", "tp"))


def block_and_inputs(length, dtype=torch.float32, batch=2, **options):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        block = fuse.nn.DiTBlock(96, 4, 64, 512, 24, **options)
        for name, weight in block.named_parameters():
            weight.add_(0.3 * torch.randn_like(weight) * ("norm" in name))
        x, temb = torch.randn(batch, length, 96, dtype=dtype), torch.randn(2, 24)
        return block.to(dtype), (x, temb, torch.randint(6, (length,)), fuse.RopeTable.build(length, 48))


def run(block, x, *rest):
    return block.all_tokens(block(block.own_tokens(x), *rest), x.shape[1])


def blocks(ranks):
    for tp in (degree for degree in (1, 2, 4) if degree <= ranks):
        mesh = mesh_of(ranks // tp, tp)
        cases = [(None, 23), ("fp8", 23), ("nvfp4", 23), ("int8_convrot64", 23), (None, 1)]
        for (format, length), dtype in itertools.product(cases, (torch.float32, torch.bfloat16)):
            block, (x, temb, rows, table) = block_and_inputs(length, dtype, mlp_tokens=4 if format == "fp8" else None)
            block, rows = block.quantize(format) if format else block, [(0, 9, 4), (9, 23, 1)] if format else rows
            expected = block(x, temb, rows, table)
            out = run(copy.deepcopy(block).parallelize(mesh), x, temb, rows, table)
            # In bf16 the ranks' shares are rounded, and quantized, before they are added.
            assert distance(out, expected) < (2e-6 if dtype == torch.float32 else 0.01), (tp, format, length, dtype)
        print(f"ulysses {ranks // tp} x tp {tp}")

    with pytest.raises(ValueError, match=r"tp cannot be \d for these sizes and formats; it can be \[1\]"):
        block_and_inputs(5)[0].quantize("int8_convrot").parallelize(mesh_of(1, ranks))
    with pytest.raises(ValueError, match=r"ulysses cannot be \d for 3 heads on each rank; it can be \[1, 3\]"):
        fuse.nn.DiTBlock(8, 3, 8, 8, 8).parallelize(mesh_of(ranks, 1))
    if DEVICE == "cuda":
        block, inputs = block_and_inputs(5201, torch.bfloat16, batch=1, attention="8bit")
        expected = block.quantize("fp8")(*inputs)
        assert distance(run(block.parallelize(mesh_of(ranks, 1)), *inputs), expected) < 0.005


def predict(model, inputs):
    return model(**inputs, return_dict=False)[0]


def gather(x, gather_dim, group):
    """torch's functional gather crashes on CUDA tensors over gloo, with stock diffusers too."""
    parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts, gather_dim)


@mock.patch("torch.distributed._functional_collectives.all_gather_tensor", gather)
def models(ranks):
    """diffusers looks for an accelerator, but runs on a CPU once it is past that."""
    from diffusers import ContextParallelConfig, TensorParallelConfig
    from diffusers.hooks import tensor_parallel

    from interfuse.adapters import samples

    samples.TEXT = 9  # three ranks then divide every length, as diffusers needs over gloo
    tensor_parallel._SUPPORTED_TP_DEVICES = (DEVICE,)
    configs = {"ulysses": lambda: ContextParallelConfig(ulysses_degree=ranks)}
    configs["tp"] = lambda: TensorParallelConfig(tp_degree=ranks)
    cases = [*itertools.product(["flux", "flux2", "qwen_image_zero_cond_t"], configs)]
    cases += [("minimax_h3", "ulysses"), ("wan_per_token", "ulysses")]
    for (name, kind), precision in zip(cases, itertools.cycle([None, "8bit", "8bit"]), strict=False):
        for order in (1, -1):
            model, inputs = build(name, DEVICE)
            expected, reports = predict(model, inputs), []

            def parallelize(model=model, kind=kind):
                with (
                    mock.patch("torch._C._get_accelerator", lambda: torch.device(DEVICE)),
                    mock.patch("torch.accelerator.device_count", lambda: 1),
                ):
                    model.enable_parallelism(config=configs[kind]())

            def accelerate(model=model, precision=precision, reports=reports):
                reports.append(fuse.accelerate(model, attention=precision))

            for step in [parallelize, accelerate][::order]:
                step()
            with mock.patch.object(attention._OP, "run", wraps=attention._OP.run) as eight_bit, torch.no_grad():
                assert distance(predict(model, inputs), expected) < 1e-5, (name, kind)
            assert eight_bit.called == bool(precision) and all("DTensor" in why for why in reports[0].skipped.values())
        print(name, kind, precision)


def death(ranks):
    block, inputs = block_and_inputs(10)
    run(block.parallelize(mesh_of(ranks, 1)), *inputs)
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(RuntimeError):
        run(block, *inputs)
    print("raised", flush=True)
    os._exit(0)


if __name__ == "__main__":
    jobs, rank, ranks, folder = sys.argv[1].split(","), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    attention.SMALLEST_CALLS["8bit"] = 0, 0  # so that these small calls reach the 8-bit op
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=10), ranks, rank)
    for job in jobs:
        globals()[job](ranks)
    dist.barrier()
    dist.destroy_process_group()
