"""Allocations that start poisoned and detect an out-of-bounds access."""

import ctypes
import mmap

from tests.support.emulator.kernels import KernelFault

POISON = 0xCB
PAGE = mmap.PAGESIZE

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Allocation:
    """It lies between two pages that crash on any access, and ends within 16 bytes of the second."""

    def __init__(self, size, pinned):
        usable_bytes = size + -size % PAGE
        self._pages = mmap.mmap(-1, usable_bytes + 2 * PAGE)
        self._first = ctypes.addressof(ctypes.c_char.from_buffer(self._pages)) + PAGE
        self._last = self._first + usable_bytes
        self.start, self.size, self.pinned = self._last - (size + -size % 16), size, pinned
        ctypes.memset(self._first, POISON, usable_bytes)
        for guard in (self._first - PAGE, self._last):
            assert _protect(guard, PAGE, 0) == 0

    def contains_range(self, address, size):
        return self.start <= address and address + size <= self.start + self.size

    def check_margins(self):
        for start, end in ((self._first, self.start), (self.start + self.size, self._last)):
            if ctypes.string_at(start, end - start).count(POISON) != end - start:
                raise KernelFault(f"a write just outside an allocation of {self.size} bytes")
