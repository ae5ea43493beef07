"""Page-locked host memory, which a GPU reads and writes without the CPU."""

import ctypes
import threading
import weakref
from collections import defaultdict, deque
from contextlib import suppress

import numpy as np

from rcnn_runtime.cuda import driver
from rcnn_runtime.errors import BackendError

MAX_IDLE_BYTES = 128 << 20


class PinnedPool:
    """Buffers that return to the pool when their arrays are dropped. Any thread may use it."""

    def __init__(self, gpu: driver.Gpu) -> None:
        self._gpu, self._is_closed = gpu, False
        self._capacities: dict[int, int] = {}
        self._idle: dict[int, deque[int]] = defaultdict(deque)
        self._lock = threading.RLock()  # The garbage collector may return a buffer inside `allocate`.

    def allocate(self, byte_count: int) -> np.ndarray:
        """Return an uninitialised (byte_count,) uint8 array. It stays valid after `close`."""
        # Pinning takes about a millisecond, so sizes are rounded up by at most a quarter to share buffers.
        capacity = byte_count + -byte_count % (1 << max(byte_count.bit_length() - 3, 12))
        with self._lock:
            address = self._idle[capacity].pop() if self._idle[capacity] else self._allocate_pinned(capacity)
        memory = (ctypes.c_uint8 * capacity).from_address(address)
        weakref.finalize(memory, self._recycle_buffer, address).atexit = False
        return np.frombuffer(memory, np.uint8, byte_count)

    def owns_address(self, address: int) -> bool:
        """Whether one of this pool's buffers starts at `address`."""
        return address in self._capacities

    def close(self) -> None:
        """Free the idle buffers now, and the others when they are dropped."""
        self._is_closed = True
        self._free_idle()

    def _allocate_pinned(self, capacity: int) -> int:
        if sum(size * len(addresses) for size, addresses in self._idle.items()) > MAX_IDLE_BYTES:
            self._free_idle()
        with self._gpu.current():
            address = int(driver.call("cuMemHostAlloc", capacity, 0))
        self._capacities[address] = capacity
        return address

    def _recycle_buffer(self, address: int) -> None:
        self._idle[self._capacities[address]].append(address)
        if self._is_closed:
            self._free_idle()

    def _free_idle(self) -> None:
        # After a GPU fault every driver call fails; the fault itself has been reported.
        with self._lock, suppress(BackendError), self._gpu.current():
            for addresses in list(self._idle.values()):
                while addresses:
                    del self._capacities[address := addresses.pop()]
                    driver.call("cuMemFreeHost", address)
