"""Accelerate a model with random weights; print what was fused, the error against stock, and the speed-up."""

import argparse

import torch

import interfuse as fuse
from interfuse.bench.model_cases import MODELS, build
from interfuse.bench.timing import wall_time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", choices=MODELS, default="flux")
parser.add_argument(
    "--shrink", type=int, help="divide the sizes; 1 is the real model (default: by the device's memory)"
)
arguments = parser.parse_args()

if torch.cuda.is_available():
    device, dtype = torch.device("cuda"), torch.bfloat16
    shrink = 1 if torch.cuda.mem_get_info()[0] > 30e9 else 2
else:
    device, dtype, shrink = torch.device("cpu"), torch.float32, 8
step = build(arguments.model, device, dtype, arguments.shrink or shrink)
print(f"{step.name}, {dtype} on {device}")

with torch.inference_mode():
    expected = step.run().float()
    before = wall_time(step.run, device)

    print(fuse.accelerate(step.model))

    error = (step.run().float() - expected).norm() / expected.norm()
    after = wall_time(step.run, device)

print(f"Error against stock: {error:.1e} (relative L2)")
print(f"Speed-up: {before / after:.2f}x ({before * 1e3:.1f} ms a step, now {after * 1e3:.1f} ms)")
