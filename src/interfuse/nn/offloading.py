"""Recognising offloading, which keeps its own lists of a module's tensors and so would miss any that replace them."""

from torch import nn


def is_group_offloaded(module: nn.Module) -> bool:
    return "group_offloading" in getattr(getattr(module, "_diffusers_hook", None), "hooks", ())
