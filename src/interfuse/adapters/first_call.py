"""Rehearsing a block before its first call, so that its kernels compile side by side."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from interfuse import backends
from interfuse.backends.triton.rehearsal import is_rehearsing, rehearsal
from interfuse.dispatch.op import dispatch_modes
from interfuse.nn.bare import FUSED, is_bare

_STATELESS = ("torch.nn.modules.", "diffusers.models.", "interfuse.")  # packages of known classes


def would_go_unnoticed(block: nn.Module, arguments: list[Any]) -> bool:
    """Whether no cache, hook, processor or module of anyone else's could see one call more."""
    if dispatch_modes() or not all(x is None or isinstance(x, (Tensor, int, float, str)) for x in arguments):
        return False
    if not type(block).__module__.startswith(_STATELESS):
        return False
    for child in list(block.modules())[1:]:
        obstacle = getattr(child.forward, FUSED, None)
        if not type(child).__module__.startswith(_STATELESS) or not is_bare(child, type(child)) or child.training:
            return False
        if obstacle(child) if obstacle else hasattr(child, "processor"):
            return False
    return True


def rehearse(forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> None:
    """A fused forward never writes its inputs, so it can be run with no effect."""
    arguments = tree_leaves((args, kwargs))
    device = next((x.device for x in arguments if isinstance(x, Tensor)), None)
    if device is None or device.type != "cuda" or backends.choose(device) != "triton" or is_rehearsing():
        return
    if would_go_unnoticed(block, arguments) and not torch.cuda.is_current_stream_capturing():
        with rehearsal(device):
            forward(block, *args, **kwargs)
