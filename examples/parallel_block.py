"""Run H3 blocks over several GPUs, or CPU processes, and compare with one.

torchrun --standalone --nproc-per-node 4 examples/parallel_block.py --tp 2
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import interfuse as fuse

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tp", type=int, default=1, help="ranks that share the weights; the rest share the tokens")
arguments = parser.parse_args()

ranks = int(os.environ["WORLD_SIZE"])
on_gpus = torch.cuda.device_count() >= ranks
shape = (ranks // arguments.tp, arguments.tp)
dist.init_process_group("nccl" if on_gpus else "gloo")
mesh = init_device_mesh("cuda" if on_gpus else "cpu", shape, mesh_dim_names=("ulysses", "tp"))
torch.set_default_device(mesh.device_type)
torch.manual_seed(0)  # every rank makes the same weights and inputs

width, heads, mlp_width, length = (5376, 56, 14336, 15399) if on_gpus else (256, 4, 512, 203)
blocks = [fuse.nn.DiTBlock(width, heads, 128, mlp_width, 64, dtype=torch.bfloat16).quantize("fp8") for _ in range(2)]
x, temb, table = torch.randn(1, length, width).bfloat16(), torch.randn(1, 64), fuse.RopeTable.build(length, 96)
rows = [(0, 50, 1), (50, length, 0)]  # text, then video

expected = x
for block in blocks:
    expected = block(expected, temb, rows, table)

blocks = [copy.deepcopy(block).parallelize(mesh) for block in blocks]
x = blocks[0].own_tokens(x)
for block in blocks:
    x = block(x, temb, rows, table)
x = blocks[0].all_tokens(x, length)

if dist.get_rank() == 0:
    error = (x - expected).float().norm() / expected.float().norm()
    print(f"ulysses {shape[0]} x tp {shape[1]} on {mesh.device_type}: {error:.1e} from one process (relative L2)")
dist.barrier()
dist.destroy_process_group()
