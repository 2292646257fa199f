"""What is done to a weight once, so that each call reads it faster. Its bytes and its address stay."""

import ctypes
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_MADV_COLLAPSE = 25  # from Linux 6.1
_FINITE = "_interfuse_finite_at"


def _is_in_memory(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.is_contiguous()


def note_if_finite(codes: Tensor) -> None:
    """Look through FP8 codes for NaN, so that the matmul need not until torch counts a write to them."""
    countable = _is_in_memory(codes) and codes.numel() > 0 and not codes.is_inference()
    if countable and codes.max() < 0xFF and codes.view(torch.int8).max() < 0x7F:
        vars(codes)[_FINITE] = codes.data_ptr(), codes._version


def is_noted_finite(codes: Tensor) -> bool:
    note = vars(codes).get(_FINITE)
    return note is not None and not codes.is_inference() and note == (codes.data_ptr(), codes._version)


@cache
def huge_page_bytes() -> int:
    """Zero where there are none, or where the administrator has turned them off."""
    with suppress(OSError, ValueError):
        if "[never]" not in (_SETTINGS / "enabled").read_text():
            return int((_SETTINGS / "hpage_pmd_size").read_text())
    return 0


def move_to_huge_pages(tensor: Tensor) -> None:
    """Those that lie wholly within it, if Linux agrees. With small ones, each 4 KB costs a walk of the page table."""
    if _is_in_memory(tensor):
        page = huge_page_bytes()
        if page and (size := tensor.nbytes - (skipped := -tensor.data_ptr() % page)) >= page:
            start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(size - size % page)
            ctypes.CDLL(None).madvise(start, length, _MADV_COLLAPSE)
