"""Having the C library reuse freed memory.

glibc returns each large block to the system as soon as it is freed, and the next one is then
faulted in and zeroed page by page. Checking a graph copies its weights many times, and would spend
up to a quarter of its time on that.
"""

import ctypes
import mmap
import platform

from ptq.execution.memory import HOST, free_bytes

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # options of mallopt


def reuse_freed_memory(peak: int) -> None:
    """From now on, keep freed memory in this process, which expects to need about `peak` bytes.

    Gaps in the heap raise the peak, so nothing changes unless twice that is free.
    """
    if platform.libc_ver()[0] != "glibc" or 2 * peak > free_bytes(HOST):
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    # Grow the heap now, to ask for huge pages there. A page takes no memory until it is used.
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(peak)):
        start = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(start, ctypes.c_size_t(peak), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
