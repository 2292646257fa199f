"""Vector kernels for x86-64 and Arm CPUs, compiled through llvmlite. Importing this module does not import it."""

from functools import cache
from importlib import import_module
from typing import Any

import torch

OLDEST_LLVM = 20  # that of llvmlite 0.45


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
    if version < OLDEST_LLVM:
        return f"llvmlite 0.45 or later is needed, found one with LLVM {version}"
    return None if target() else "it needs AVX2 or NEON"
