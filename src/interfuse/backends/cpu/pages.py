"""Huge pages for weights. With small ones, each 4 KB that a token reads costs a walk of the page table."""

import ctypes
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_MADV_COLLAPSE = 25  # from Linux 6.1


@cache
def huge_page_bytes() -> int:
    """Zero where there are none, or where the administrator has turned them off."""
    with suppress(OSError, ValueError):
        if "[never]" not in (_SETTINGS / "enabled").read_text():
            return int((_SETTINGS / "hpage_pmd_size").read_text())
    return 0


def move_to_huge_pages(tensor: Tensor) -> None:
    """Those that lie wholly within a contiguous tensor. Its address and values stay, and Linux is free to refuse."""
    if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.is_contiguous():
        page = huge_page_bytes()
        if page and (size := tensor.nbytes - (skipped := -tensor.data_ptr() % page)) >= page:
            start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(size - size % page)
            ctypes.CDLL(None).madvise(start, length, _MADV_COLLAPSE)
