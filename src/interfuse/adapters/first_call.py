"""Rehearsing a block before its first call, so that its kernels compile side by side."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from interfuse.backends.triton.rehearsal import is_rehearsing, rehearsal
from interfuse.dispatch.op import backend_for, dispatch_modes
from interfuse.nn.bare import FUSED, is_bare

# The packages of known classes.
_STATELESS = ("torch.nn.modules.", "diffusers.models.", "peft.tuners.lora.layer", "interfuse.")


def is_known(cls: type) -> bool:
    return cls.__module__.startswith(_STATELESS)


def would_go_unnoticed(block: nn.Module, arguments: Any) -> bool:
    """Whether no cache, hook, processor or module of anyone else's could see one call more, or one less."""
    if not all(x is None or isinstance(x, (Tensor, int, float, str)) for x in tree_leaves(arguments)):
        return False
    if dispatch_modes() or not is_known(type(block)):
        return False
    for child in list(block.modules())[1:]:
        obstacle = getattr(child.forward, FUSED, None)
        if not is_known(type(child)) or not is_bare(child, type(child)) or child.training:
            return False
        if child._compiled_call_impl or (obstacle(child) if obstacle else hasattr(child, "processor")):
            return False
    return True


def rehearse(forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> None:
    """A fused forward never writes its inputs, so it can be run with no effect."""
    arguments = tree_leaves((args, kwargs))
    device = next((x.device for x in arguments if isinstance(x, Tensor)), None)
    if device is None or device.type != "cuda" or backend_for(device) != "triton" or is_rehearsing():
        return
    if would_go_unnoticed(block, arguments) and not torch.cuda.is_current_stream_capturing():
        with rehearsal(device):
            forward(block, *args, **kwargs)
