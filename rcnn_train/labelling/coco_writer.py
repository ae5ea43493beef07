"""Writes frames and a teacher's detections as a COCO data set that names the teacher."""

import json
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from rcnn_runtime.media.frame_sampling import SampledFrame
from rcnn_runtime.pictures import read_image
from rcnn_runtime.system.atomic_write import write_atomically
from rcnn_train.data import DataError
from rcnn_train.data.file_index import has_image_suffix
from rcnn_train.data.formats.coco import LABELS_VERSION
from rcnn_train.labelling.teacher import Teacher

JPEG_QUALITY = 95


class LabellingResult(NamedTuple):
    """The number of images that were written, and the number of boxes of each class."""

    image_count: int
    box_counts: Counter[str]


def check_output_directory(out: Path) -> None:
    """Raise `DataError` unless `out` does not exist or is an empty directory other than the current one."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DataError(f"{out} already exists and is never overwritten; choose another output directory")
    # The finished directory replaces the empty one, which would leave a shell in a deleted directory.
    if out.exists() and out.samefile("."):
        raise DataError(f"the output directory {out} is the current directory; name a new one")


def write_coco_dataset(
    frames: Iterable[SampledFrame], stems: list[str], teacher: Teacher, out: Path
) -> LabellingResult:
    """Create the directory `out` atomically, with `frames` in `images/` and labels in `annotations.json`.

    `stems` has the start of the saved names for each file that the frames come from.
    """
    check_output_directory(out)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    with write_atomically(out) as temporary_path:
        (temporary_path / "images").mkdir(parents=True)
        for image_id, frame in enumerate(frames, 1):
            file_index, frame_index = frame.key[0], frame.key[1] or 0
            is_image = has_image_suffix(frame.path)
            name = stems[file_index] + (frame.path.suffix if is_image else f"_frame_{frame_index:06d}.jpg")
            path = temporary_path / "images" / name
            record = {"id": image_id, "file_name": f"images/{name}"}
            if is_image:
                shutil.copyfile(frame.path, path)
            else:
                Image.fromarray(frame.image[..., ::-1]).save(path, quality=JPEG_QUALITY)
                record |= {"video_id": file_index + 1, "frame_id": frame_index}
            image = read_image(path)  # The teacher labels the saved image, with its compression artefacts.
            images.append(record | {"width": image.shape[1], "height": image.shape[0]})
            for (x1, y1, x2, y2), score, class_id, _ in teacher(image):
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": image_id,
                        "category_id": class_id,
                        "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
                        "area": round((x2 - x1) * (y2 - y1), 2),
                        "iscrowd": 0,
                        "score": round(score, 4),
                    }
                )
        if not images:
            raise DataError("the footage has no readable frame between the start and stop options")
        document = {
            "info": {
                "description": f"model-labelled by {teacher.name}",
                "rcnn_edge": {"version": LABELS_VERSION, "teacher": teacher.name, "score": teacher.score},
            },
            "categories": [{"id": class_id, "name": name} for class_id, name in teacher.classes.items()],
            "images": images,
            "annotations": annotations,
        }
        (temporary_path / "annotations.json").write_text(json.dumps(document, indent=1), encoding="utf-8")
    box_counts = Counter(teacher.classes[annotation["category_id"]] for annotation in annotations)
    return LabellingResult(len(images), box_counts)
