"""Asks the system for memory-mapped weights ahead of their use."""

import ctypes
import mmap
import sys
from collections.abc import Iterable

from torch import Tensor

# Linux cuts one request down to the device's read-ahead size, which can be as small as this.
REQUEST_BYTES = 128 << 10

if sys.platform != "win32":
    libc = ctypes.CDLL(None)
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]


def read_ahead(tensors: Iterable[Tensor]) -> None:
    """Start reading them all at once.

    Left to page faults, the disk would see one small request at a time.
    """
    if sys.platform == "win32":
        return
    for tensor in tensors:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        size = tensor.data_ptr() + tensor.nbytes - start
        resident = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        libc.mincore(start, size, resident)
        if b"\0" in resident.raw:
            for offset in range(0, size, REQUEST_BYTES):
                libc.madvise(start + offset, min(REQUEST_BYTES, size - offset), mmap.MADV_WILLNEED)
