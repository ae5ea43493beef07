import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from rcnn_train.ops import selective_search as search
from rcnn_train.ops.selective_search import selective_search
from tests.train.model.small_networks import make_config

CONFIG = make_config("rcnn", search_size=100)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path))
    return tmp_path / search.CACHE_FILE


@pytest.fixture
def image():
    image = np.random.default_rng(0).integers(90, 160, (120, 200, 3), np.uint8)
    image[20:80, 120:180] = (0, 0, 255)
    return image


def test_an_object_is_found_in_original_coordinates_and_the_order_never_changes(image):
    first, second = (selective_search(image, CONFIG, cache=False) for _ in range(2))
    assert len(first) > 5 and np.array_equal(first, second)
    assert np.abs(first - [120, 20, 180, 80]).max(1).min() <= 4
    assert np.array_equal(selective_search(image, CONFIG.with_changes({"search_proposals": 3})), first[:3])


def test_the_cache_is_keyed_by_content_and_settings(image, monkeypatch):
    searched, real = [], search._run_search
    monkeypatch.setattr(search, "_run_search", lambda *arguments: searched.append(1) or real(*arguments))
    assert np.array_equal(selective_search(image, CONFIG), selective_search(image.copy(), CONFIG))
    assert len(searched) == 1
    selective_search(image[::-1], CONFIG)
    selective_search(image, CONFIG.with_changes({"search_scale": 200}))
    monkeypatch.setenv("RCNN_SEARCH_CACHE_MIB", "0")
    selective_search(image, CONFIG)
    assert len(searched) == 4


def test_a_full_cache_evicts_the_oldest(cache, monkeypatch):
    monkeypatch.setenv("RCNN_SEARCH_CACHE_MIB", "1")
    for key in range(30):
        search._get_or_compute(bytes([key]), lambda: bytes(100_000))
    assert cache.stat().st_size < 1.2 * 2**20
    assert search._get_or_compute(bytes([29]), lambda: b"new") == bytes(100_000)
    assert search._get_or_compute(bytes([0]), lambda: b"new") == b"new"


@pytest.mark.parametrize("damage", ["header", "schema", "boxes", "length"])
def test_a_damaged_cache_is_rebuilt(cache, image, damage):
    expected = selective_search(image, CONFIG)
    content = cache.read_bytes()
    with closing(sqlite3.connect(cache)) as store:
        ((boxes,),) = store.execute("SELECT boxes FROM regions")
    damaged = {
        "header": b"no database" * 100,
        "schema": content.replace(b"boxes BLOB", b"b\xffxes BL(B"),
        "boxes": content.replace(boxes[:32], boxes[:8] + bytes(24)),
        "length": content[: len(content) // 2],
    }[damage]
    assert damaged != content
    cache.write_bytes(damaged)
    assert np.array_equal(selective_search(image, CONFIG), expected)
    assert cache.read_bytes() != damaged


def test_it_needs_no_torch():
    code = "import sys, rcnn_train.ops.selective_search; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
