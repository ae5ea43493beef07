"""One small data set, written in each format."""

import json
from urllib.parse import quote

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 80, 40
NAMES = ["cat", "café au lait"]
SCENE = {
    "a": [("cat", 0, 4, 20, 30), ("café au lait", 10.5, 2, 80, 40)],
    "b b": [("cat", 40, 10, 60, 20)],
    "empty": [],
}


def write_image(path, size=(WIDTH, HEIGHT), seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode())
    return path


def write_images(directory, scene):
    for seed, stem in enumerate(scene):
        write_image(directory / f"{stem}.jpg", seed=seed)


def make_coco_document(scene=SCENE, ids=(1, 2)):
    boxes = [(image_id, *box) for image_id, boxes in enumerate(scene.values()) for box in boxes]
    return {
        "images": [
            {"id": image_id, "file_name": f"{stem}.jpg", "width": WIDTH, "height": HEIGHT}
            for image_id, stem in enumerate(scene)
        ],
        "annotations": [
            {
                "id": index,
                "image_id": image_id,
                "category_id": ids[NAMES.index(name)],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
            for index, (image_id, name, x1, y1, x2, y2) in enumerate(boxes)
        ],
        "categories": [{"id": class_id, "name": name} for class_id, name in zip(ids, NAMES, strict=True)],
    }


def write_coco(root, scene=SCENE, document=None, name="labels.json"):
    write_images(root / "images", scene)
    return write_text(
        root / name, json.dumps(document or make_coco_document(scene), indent=1, ensure_ascii=False)
    )


def write_voc(root, scene=SCENE):
    write_images(root / "JPEGImages", scene)
    for stem, boxes in reversed(scene.items()):
        objects = "".join(
            f"<object><name>{name}</name>\n<bndbox>\n<xmin>{x1}</xmin>\n<ymin>{y1}</ymin>\n"
            f"<xmax>{x2}</xmax>\n<ymax>{y2}</ymax>\n</bndbox></object>\n"
            for name, x1, y1, x2, y2 in boxes
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        content = f"<annotation><filename>{stem}.jpg</filename>{size}\n{objects}</annotation>\n"
        label_file = write_text(root / "Annotations" / f"{stem}.xml", content)
    return label_file


def write_yolo_labels(directory, scene):
    for stem, boxes in reversed(scene.items()):
        rows = "".join(
            f"{NAMES.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
            f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
            for name, x1, y1, x2, y2 in boxes
        )
        label_file = write_text(directory / f"{stem}.txt", rows)
    return label_file


def write_yolo(root, scene=SCENE):
    write_images(root / "train/images", scene)
    write_text(root / "data.yaml", f"train: ../train/images\nnc: 2\nnames: [{', '.join(NAMES)}]\n")
    return write_yolo_labels(root / "train/labels", scene)


def write_darknet(root, scene=SCENE):
    write_images(root / "obj", scene)
    write_text(root / "obj.data", "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\n")
    write_text(root / "obj.names", "\n".join(NAMES) + "\n")
    write_text(root / "train.txt", "".join(f"data/obj/{stem}.jpg\n" for stem in scene))
    return write_yolo_labels(root / "obj", scene)


def write_cvat(root, scene=SCENE):
    write_images(root / "images", scene)
    images = "".join(
        f'<image name="{stem}.jpg" width="{WIDTH}" height="{HEIGHT}">\n'
        + "".join(
            f'<box label="{name}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>\n'
            for name, x1, y1, x2, y2 in boxes
        )
        + "</image>\n"
        for stem, boxes in scene.items()
    )
    return write_text(root / "annotations.xml", f"<annotations>\n{images}</annotations>\n")


def write_labelme(root, scene=SCENE):
    write_images(root, scene)
    for stem, boxes in reversed(scene.items()):
        shapes = [
            {"label": name, "points": [[x2, y1], [x1, y2]], "shape_type": "rectangle"}
            for name, x1, y1, x2, y2 in boxes
        ]
        document = {"shapes": shapes, "imagePath": f"{stem}.jpg", "imageWidth": WIDTH, "imageHeight": HEIGHT}
        label_file = write_text(root / f"{stem}.json", json.dumps(document, indent=1))
    return label_file


def write_csv(root, scene=SCENE):
    write_images(root / "images", scene)
    rows = [(f"{stem}.jpg", *box) for stem, boxes in scene.items() for box in boxes or [[""] * 5]]
    lines = ["filename,class,xmin,ymin,xmax,ymax", *(",".join(map(str, row)) for row in rows)]
    return write_text(root / "labels.csv", "\n".join(lines) + "\n")


def make_label_studio_task(stem, boxes):
    results = [
        {
            "id": f"region{index}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": WIDTH,
            "original_height": HEIGHT,
            "value": {
                "x": 100 * x1 / WIDTH,
                "y": 100 * y1 / HEIGHT,
                "width": 100 * (x2 - x1) / WIDTH,
                "height": 100 * (y2 - y1) / HEIGHT,
                "rotation": 0,
                "rectanglelabels": [name],
            },
        }
        for index, (name, x1, y1, x2, y2) in enumerate(boxes)
    ]
    image = f"/data/upload/3/0a1b2c3d-{quote(stem)}.jpg"
    return {
        "id": stem,
        "annotations": [{"result": results, "was_cancelled": False}],
        "data": {"image": image},
    }


def write_label_studio(root, scene=SCENE):
    write_images(root / "images", scene)
    tasks = [make_label_studio_task(stem, boxes) for stem, boxes in scene.items()]
    return write_text(root / "project-3.json", json.dumps(tasks, indent=1, ensure_ascii=False))


def write_kitti(root, scene=SCENE):
    write_images(root / "image_2", scene)
    for stem, boxes in reversed(scene.items()):
        rows = "".join(
            f"{name} 0.00 0 -1.57 {x1} {y1} {x2} {y2} 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"
            for name, x1, y1, x2, y2 in boxes
        )
        label_file = write_text(root / "label_2" / f"{stem}.txt", rows)
    return label_file


WRITERS = [
    write_coco,
    write_voc,
    write_yolo,
    write_darknet,
    write_cvat,
    write_labelme,
    write_csv,
    write_label_studio,
    write_kitti,
]
"""Each returns the label file that holds the first image's boxes."""


def to_scene(dataset):
    """Return `dataset` in the form of `SCENE`."""
    return {
        sample.path.stem: [
            (dataset.class_names[label], *(round(value, 2) for value in box))
            for label, box in zip(sample.labels, sample.boxes.tolist(), strict=True)
        ]
        for sample in dataset
    }
