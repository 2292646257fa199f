"""Huge pages. With small ones, each 4 KB costs a walk of the page table, and a fault when it is first written."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25  # the second from Linux 6.1
FRESH_BYTES = 32 << 20  # from which malloc maps new memory each time


@cache
def huge_page_bytes() -> int:
    """Zero where there are none, or where the administrator has turned them off."""
    with suppress(OSError, ValueError):
        if "[never]" not in (_SETTINGS / "enabled").read_text():
            return int((_SETTINGS / "hpage_pmd_size").read_text())
    return 0


def _advise(tensor: Tensor, advice: int) -> None:
    """On the huge pages that lie wholly within a dense tensor. Linux is free to refuse."""
    page = huge_page_bytes()
    if page and (size := tensor.nbytes - (skipped := -tensor.data_ptr() % page)) >= page:
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(size - size % page)
        ctypes.CDLL(None).madvise(start, length, advice)


def move_to_huge_pages(tensor: Tensor) -> None:
    """Its address and values stay."""
    if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.is_contiguous():
        _advise(tensor, _MADV_COLLAPSE)


def in_huge_pages(allocate: Callable[[], Tensor]) -> Tensor:
    """A new tensor. The faults of small pages would take several times as long as the kernel that fills it."""
    _advise(tensor := allocate(), _MADV_HUGEPAGE)
    return tensor
