"""Settings of the whole process, for a rank that is about to compute."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hpcdl.runs.rank import launched_position

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


@contextmanager
def tuned_process() -> Iterator[None]:
    """Enter before torch starts its threads, which inherit the flushing of denormals."""
    if launched_position() and "MALLOC_MMAP_MAX_" not in os.environ:
        _keep_freed_pages()
    torch.backends.cudnn.deterministic = True  # or a resumed run would differ
    torch.set_flush_denormal(True)  # decaying momentum is full of them, and they are slow
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _keep_freed_pages() -> None:
    """What our own launcher sets by variables: a step needs the blocks that the last freed."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
