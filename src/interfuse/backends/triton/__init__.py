"""Triton kernels for NVIDIA and AMD GPUs. Importing this module does not import Triton."""

from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import torch
from packaging.version import Version

# The tests compile every kernel for each of these. Other GPUs get the reference, as a bad kernel can hang a machine.
TARGETS = (
    *("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "sm_121"),
    *("gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"),
)


def target_name(device: torch.device) -> str:
    """A GPU's architecture, such as sm_90 or gfx942."""
    properties = torch.cuda.get_device_properties(device)
    return properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"


def has_hopper_kernels(target: str) -> bool:
    """Gluon is experimental, and a mistake about its barriers would hang the GPU, so its version must be known."""
    return target == "sm_90" and Version(import_module("triton").__version__).release < (3, 10)


def fits_attention_kernels(q: torch.Tensor) -> bool:
    return q.element_size() == 2 and q.shape[3] in (64, 128)


def why_unavailable(device: torch.device) -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if Version(triton.__version__).release < (3, 6):
        return f"Triton 3.6 or later is needed, found {triton.__version__}"
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return "it needs an NVIDIA or AMD GPU"
    if (target := target_name(device)) not in TARGETS:
        return f"the kernels are not compile-tested for {target}"
    try:
        with ThreadPoolExecutor(1) as pool:  # each of these takes some tenths of a second before the first kernel
            pool.submit(lambda: triton.runtime.cache.triton_key())
            triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds its driver glue here, and fails in many ways without a C compiler
        return f"Triton cannot start ({error})"
    return None
