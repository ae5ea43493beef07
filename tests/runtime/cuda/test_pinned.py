import pytest

from rcnn_runtime.cuda import driver, pinned
from rcnn_runtime.cuda.pinned import PinnedPool
from tests.support.emulator import emulate_gpu


@pytest.fixture
def emulator():
    with emulate_gpu() as emulator:
        yield emulator


def test_a_buffer_is_reused_only_after_its_last_view_is_dropped(emulator):
    pool = PinnedPool(driver.get_gpu(0))
    view = pool.allocate(100_000).reshape(100, -1)[:10]
    address = view.ctypes.data
    assert pool.owns_address(address) and pool.allocate(100_000).ctypes.data != address
    del view
    assert pool.allocate(99_000).ctypes.data == address
    assert len(emulator.allocations) == 2


def test_a_buffer_outlives_its_pool_and_is_then_freed(emulator):
    pool = PinnedPool(driver.get_gpu(0))
    kept = pool.allocate(5000)
    pool.allocate(5000)
    pool.close()
    kept[:] = 7
    assert len(emulator.allocations) == 1
    del kept
    assert not emulator.allocations


def test_buffers_of_distinct_sizes_do_not_accumulate(emulator, monkeypatch):
    monkeypatch.setattr(pinned, "MAX_IDLE_BYTES", 1 << 20)
    pool = PinnedPool(driver.get_gpu(0))
    for byte_count in range(10_000, 1_000_000, 10_000):
        assert len(pool.allocate(byte_count)) == byte_count
        assert sum(allocation.size for allocation in emulator.allocations.values()) <= 2 << 20
