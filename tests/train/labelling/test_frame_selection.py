import numpy as np

from rcnn_train.labelling import frame_selection
from rcnn_train.labelling.frame_selection import select_diverse_frames


def make_frame(level):
    return np.full((24, 32, 3), level, np.uint8)


def test_a_static_scene_uses_one_frame():
    levels = [10] * 50 + [80, 160] + [10] * 50 + [240]
    assert select_diverse_frames(enumerate(map(make_frame, levels)), 20) == [0, 50, 51, 102]


def test_the_most_different_frames_are_selected_first():
    assert select_diverse_frames(enumerate(map(make_frame, [0, 1, 2, 120, 121, 250, 249])), 3) == [0, 4, 5]


def test_a_brief_event_survives_in_a_long_video(monkeypatch):
    monkeypatch.setattr(frame_selection, "MIN_POOL_SIZE", 16)
    for event in (101, 102, 103, 104):
        levels = [200 if index == event else index % 3 for index in range(400)]
        assert event in select_diverse_frames(enumerate(map(make_frame, levels)), 2)
