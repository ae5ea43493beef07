"""Selects frames, labels them and writes the data set: the function behind `rcnn label`."""

from collections.abc import Sequence
from pathlib import Path

from rcnn_runtime.log import log
from rcnn_runtime.progress import iterate_with_progress
from rcnn_train.labelling.coco_writer import LabellingResult, check_output_directory, write_coco_dataset
from rcnn_train.labelling.footage import create_sampler, make_distinct_stems
from rcnn_train.labelling.frame_selection import select_diverse_frames
from rcnn_train.labelling.teacher import Teacher

DEFAULT_FRAME_COUNT = 200


def label_footage(
    footage: Sequence[Path],
    out: Path,
    *,
    teacher: str = "facebook/detr-resnet-50",
    only: Sequence[str] = (),
    score: float = 0.8,
    count: int | None = None,
    start: int = 0,
    stop: int | None = None,
    step: int | None = None,
    device: str = "auto",
) -> LabellingResult:
    """Write diverse frames and a teacher model's detections as a COCO data set.

    Args:
        footage: Videos, images, or directories of either.
        out: A directory that is empty or does not exist.
        teacher: The repo or directory of a Hugging Face object detector.
        only: The classes to label. By default all of the teacher's.
        score: The minimum score of a label.
        count: The number of frames to select. None is 200 or, with `step`, all.
        start: The index of the first frame of each video.
        stop: The index of the frame before which each video stops.
        step: The interval between the frames that are read from a video.
        device: "auto", "cpu", "cuda" or "cuda:N".
    """
    check_output_directory(out)
    sampler = create_sampler(footage, start=start, stop=stop, step=step or 1)
    model = Teacher(teacher, score=score, only=only, device=device)
    log.info("Teacher %s on %s", teacher, model.device)
    keys = None
    if count or not step:
        candidates = iterate_with_progress(sampler.read_frames(), "Selecting")
        keys = select_diverse_frames(
            ((frame.key, frame.image) for frame in candidates), count or DEFAULT_FRAME_COUNT
        )
    frames = iterate_with_progress(sampler.read_frames(keys), "Labelling", len(keys) if keys else None)
    return write_coco_dataset(frames, make_distinct_stems(sampler.paths), model, out)
