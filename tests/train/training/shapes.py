"""A data set that a detector learns in seconds: red squares and blue discs on grey noise."""

import json

import cv2
import numpy as np

from rcnn_train.data import open_data

CLASSES = {"square": 0, "disc $\\x$": 7}
"""Id 0, a gap between the ids, and a name that matplotlib would read as a formula."""
SMALL_INPUT = {"min_size": 96, "max_size": 128}


def write_shapes(root, count, seed=0, size=(128, 96), sides=(22, 44), classes=CLASSES, change=None):
    """A COCO directory. Every sixth image is empty, and every fourth is portrait."""
    random = np.random.default_rng(seed)
    root.mkdir(parents=True)
    images, annotations = [], []
    for number in range(count):
        width, height = size[::-1] if number % 4 == 3 else size
        image = random.integers(90, 160, (height, width, 3), np.uint8)
        for kind, class_id in enumerate(classes.values() if number % 6 != 5 else ()):
            side = int(random.integers(*sides))
            left = int(random.integers(0, width // 2 - side + 1)) + (kind + number) % 2 * width // 2
            top = int(random.integers(0, height - side))
            if kind == 0:
                image[top : top + side, left : left + side] = (0, 0, 255)
            else:
                cv2.circle(image, (left + side // 2, top + side // 2), side // 2, (255, 0, 0), -1)
            box = [left, top, side, side]
            annotations.append(
                {"id": len(annotations), "image_id": number, "category_id": class_id, "bbox": box}
            )
        cv2.imwrite(str(root / f"{number}.png"), image)
        images.append({"id": number, "file_name": f"{number}.png", "width": width, "height": height})
    categories = [{"id": class_id, "name": name} for name, class_id in classes.items()]
    document = {"images": images, "annotations": annotations, "categories": categories}
    if change:
        change(document)
    (root / "labels.json").write_text(json.dumps(document))
    return root


def shapes(root, count, **options):
    return open_data(write_shapes(root, count, **options)).all
