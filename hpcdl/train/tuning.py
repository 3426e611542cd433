"""Settings of the whole process, for a rank that is about to compute."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hpcdl.rank.environment import launched_position

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_MADV_HUGEPAGE = 14
_HUGE_PAGE_HEAP_BYTES = 128 << 20  # it counts against a job's limit on virtual memory


@contextmanager
def tuned_process() -> Iterator[None]:
    """Enter before torch starts its threads, which inherit the flushing of denormals."""
    if launched_position() and platform.libc_ver()[0] == "glibc":
        if "MALLOC_MMAP_MAX_" not in os.environ:
            _keep_freed_pages()
        _prefer_huge_pages()
    torch.backends.cudnn.deterministic = True  # or a resumed run would differ
    torch.set_flush_denormal(True)  # decaying momentum is full of them, and they are slow
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _keep_freed_pages() -> None:
    """What our own launcher sets by variables: a step needs the blocks that the last freed."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)


def _prefer_huge_pages() -> None:
    """For the stretch of heap that is handed out next, which holds all of a small net's step."""
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(_HUGE_PAGE_HEAP_BYTES)
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
