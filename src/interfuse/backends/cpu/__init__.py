"""Vector kernels for x86-64 and Arm CPUs, compiled through llvmlite. Importing this module does not import it."""

from functools import cache
from importlib import import_module
from typing import Any

import torch

LLVM = 22


@cache
def target() -> Any:
    """The instruction set in use, or None if there is none."""
    return import_module(f"{__name__}.selfcheck").best_target()


def why_unavailable(device: torch.device) -> str | None:
    if device.type != "cpu":
        return "it needs a CPU"
    try:
        version = import_module("llvmlite.binding").llvm_version_info[0]
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be imported ({error})"
    if version != LLVM:  # another could abort the process on an intrinsic that has changed
        return f"it needs llvmlite 0.50, with LLVM {LLVM}, found LLVM {version}"
    return None if target() else "it needs AVX2 or NEON"
