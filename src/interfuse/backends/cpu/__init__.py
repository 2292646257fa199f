"""Vector kernels for x86-64 and Arm CPUs, compiled through llvmlite. Importing this module does not import it."""

from functools import cache
from importlib import import_module
from typing import Any

import torch


@cache
def target() -> Any:
    """The instruction set in use, or None if there is none."""
    return import_module(f"{__name__}.selfcheck").best_target()


def why_unavailable(device: torch.device) -> str | None:
    if device.type != "cpu":
        return "it needs a CPU"
    try:
        import_module("llvmlite.binding")
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be imported ({error})"
    return None if target() else "it needs AVX2 or NEON"
