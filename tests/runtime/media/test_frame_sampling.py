import cv2
import pytest

from rcnn_runtime.errors import SourceError
from rcnn_runtime.media.frame_sampling import FrameSampler
from tests.runtime.streams.fixtures import make_numbered_frame, read_frame_number, write_clip


@pytest.fixture
def paths(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), make_numbered_frame(99))
    (tmp_path / "damaged.mp4").write_text("not a video")
    return [write_clip(tmp_path / "a.mp4", 12), tmp_path / "damaged.mp4", tmp_path / "a.png"]


def read_numbers(sampler, keys=None):
    return {frame.key: read_frame_number(frame.image) for frame in sampler.read_frames(keys)}


def test_a_range_applies_to_videos_and_an_unreadable_file_is_skipped(paths, caplog):
    assert read_numbers(FrameSampler(paths, slice(2, 9, 3))) == {
        (0, 2): 2,
        (0, 5): 5,
        (0, 8): 8,
        (2, None): 99,
    }
    assert "damaged.mp4" in caplog.text


def test_listed_keys_select_their_frames(paths):
    sampler = FrameSampler(paths)
    keys = [key for file_index in range(3) for key in sampler.list_keys(file_index, 3)]
    assert read_numbers(sampler, keys) == {(0, 0): 0, (0, 4): 4, (0, 8): 8, (2, None): 99}


def test_a_required_file_must_be_readable(paths):
    with pytest.raises(SourceError, match=r"damaged\.mp4"):
        FrameSampler(paths, required=paths)
