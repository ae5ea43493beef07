import json
import re
import shutil

import pytest

from rcnn_train.data import DataError, NoLabelsError, open_data
from rcnn_train.data.problems import Problem
from tests.train.data import writers
from tests.train.data.writers import SCENE, WRITERS, to_scene, write_image, write_text


def read_scene(path, images=None):
    return to_scene(open_data(path, images).all)


def replace_in_file(path, old, new):
    content = path.read_text("utf-8")
    assert old in content
    return write_text(path, content.replace(old, new, 1))


@pytest.mark.parametrize("write", WRITERS)
def test_every_format_gives_the_same_boxes(write, tmp_path):
    write(tmp_path)
    data = open_data(tmp_path)
    assert to_scene(data.all) == SCENE
    assert not data.problems.locations


@pytest.mark.parametrize("write", WRITERS)
def test_as_windows_and_macos_save_it(write, tmp_path):
    write(tmp_path)
    for file in [file for file in tmp_path.rglob("*") if file.is_file()]:
        if file.suffix == ".jpg":
            file.rename(file.with_suffix(".jpg" if write is writers.write_darknet else ".JPG"))
        else:
            file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7")
    assert read_scene(tmp_path) == SCENE


@pytest.mark.parametrize(
    ("write", "old", "line"),
    [
        (writers.write_coco, "10.5", 34),
        (writers.write_voc, "10.5", 11),
        (writers.write_yolo, "0.565625", 2),
        (writers.write_darknet, "0.565625", 2),
        (writers.write_cvat, "10.5", 4),
        (writers.write_labelme, "10.5", 17),
        (writers.write_csv, "10.5", 3),
    ],
)
@pytest.mark.parametrize("new", ["NaN", "1e999", "null"])
def test_a_malformed_label_names_its_file_and_line(write, old, line, new, tmp_path):
    file = replace_in_file(write(tmp_path), old, new)
    with pytest.raises(DataError, match=f"{re.escape(file.name)}, line {line}:"):
        open_data(tmp_path)


@pytest.mark.parametrize(
    "write", [writers.write_coco, writers.write_voc, writers.write_cvat, writers.write_labelme]
)
def test_a_label_file_that_is_truncated_is_named(write, tmp_path):
    file = write(tmp_path)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(DataError, match=rf"{file.name}.*line \d+"):
        open_data(tmp_path)


@pytest.mark.parametrize("content", ["", "\0" * 4, "[1"])
def test_a_corrupt_split_file_is_not_skipped(content, tmp_path):
    writers.write_coco(tmp_path, name="train.json")
    write_text(tmp_path / "val.json", content)
    with pytest.raises(DataError, match=r"val\.json"):
        open_data(tmp_path)


@pytest.mark.parametrize(
    "write",
    [writers.write_coco, writers.write_voc, writers.write_cvat, writers.write_csv, writers.write_yolo],
)
def test_images_in_a_separate_directory(write, tmp_path):
    write(tmp_path / "set")
    next((tmp_path / "set").rglob("*.jpg")).parent.rename(tmp_path / "photos")
    with pytest.raises(DataError, match=r"images option|tried"):
        open_data(tmp_path / "set")
    assert read_scene(tmp_path / "set", tmp_path / "photos") == SCENE


@pytest.mark.parametrize(
    ("directory", "format_name", "splits", "boxes", "classes"),
    [
        ("bccd", "Pascal VOC", {"train": 205, "val": 87, "test": 72}, 4886, 3),
        ("coco128_yolo", "YOLO", {"train": 128, "val": 128}, 1827, 80),
        ("tiny_coco", "COCO", {"train": 50, "val": 50}, 852, 80),
        ("tiny_coco/annotations/instances_val2017.json", "COCO", {"val": 50}, 382, 80),
        ("format_stubs/roboflow_dataset/coco", "COCO", {"train": 2, "val": 1}, 4, 2),
        ("format_stubs/roboflow_dataset/voc", "Pascal VOC", {"train": 2, "val": 1}, 4, 2),
        ("format_stubs/roboflow_dataset/yolo", "YOLO", {"train": 2, "val": 1}, 4, 2),
        ("format_stubs/yolo_dataset/strict", "Darknet", {"train": 1}, 2, 10),
        ("format_stubs/yolo_dataset/labels", "YOLO", {"train": 1, "val": 1}, 4, 10),
        ("format_stubs/yolo_dataset/annotations", "YOLO", {"unsplit": 1}, 2, 10),
        (
            "format_stubs/cvat_dataset/for_images/export_project",
            "CVAT",
            {"train": 2, "val": 2, "test": 2},
            6,
            2,
        ),
        ("format_stubs/cvat_dataset/for_images/export_task", "CVAT", {"train": 2}, 1, 2),
        ("format_stubs/cvat_dataset/for_video", "CVAT", {"unsplit": 3}, 1, 3),
    ],
)
def test_real_exports(data, directory, format_name, splits, boxes, classes):
    dataset_splits = open_data(data / directory)
    assert dataset_splits.format == format_name
    assert {name: len(indices) for name, indices in dataset_splits.split_indices.items()} == splits
    assert (len(dataset_splits.all.boxes), len(dataset_splits.all.class_names)) == (boxes, classes)


def test_no_labels_raises_no_labels_error(tmp_path):
    write_image(tmp_path / "a.jpg")
    with pytest.raises(NoLabelsError, match="COCO, Pascal VOC"):
        open_data(tmp_path)
    write_text(tmp_path / "boxes.csv", "file,x,y,w,h\n")
    with pytest.raises(NoLabelsError, match=r"boxes\.csv, line 1: no column class, xmin"):
        open_data(tmp_path)


def test_a_second_format_is_reported_and_can_be_chosen(tmp_path):
    writers.write_coco(tmp_path)
    table = writers.write_csv(tmp_path, {"a": SCENE["a"]})
    assert "labels.csv" in open_data(tmp_path).problems.format_line(Problem.OTHER_FORMAT)
    assert list(read_scene(table)) == ["a"]


@pytest.mark.parametrize("write", [writers.write_voc, writers.write_labelme])
def test_the_labels_of_a_deleted_image_do_not_go_to_a_file_of_the_same_name(write, tmp_path):
    write(tmp_path)
    (tmp_path / "day").mkdir()
    for file in list(tmp_path.rglob("*.*")):
        file.rename(tmp_path / "day" / file.name)
    (tmp_path / "day/a.jpg").unlink()
    write_image(tmp_path / "night/a.jpg")
    data = open_data(tmp_path)
    assert sorted(to_scene(data.all)) == ["b b", "empty"]
    assert data.problems.get_count(Problem.MISSING) == 1


class TestCoco:
    def test_categories_that_fill_the_start_of_the_file(self, tmp_path):
        document = writers.make_coco_document()
        document["categories"][0]["definition"] = "x" * 70_000
        writers.write_coco(tmp_path, document=dict(reversed(document.items())))
        assert read_scene(tmp_path) == SCENE

    def test_id_0_and_ids_with_gaps_are_kept(self, tmp_path):
        dataset = open_data(
            writers.write_coco(tmp_path, document=writers.make_coco_document(ids=(90, 0)))
        ).all
        assert dict(zip(dataset.class_ids, dataset.class_names, strict=True)) == {
            0: "café au lait",
            90: "cat",
        }
        assert to_scene(dataset) == SCENE

    def test_splits_that_number_classes_differently_are_matched_by_name(self, tmp_path):
        writers.write_coco(tmp_path / "train")
        writers.write_coco(tmp_path / "eval/valid", document=writers.make_coco_document(ids=(2, 1)))
        train, val = open_data(tmp_path).train_val()
        assert to_scene(train) == to_scene(val) == SCENE
        assert (val.class_names, val.class_ids) == (tuple(writers.NAMES), (1, 2))
        assert {sample.path.parts[-3] for sample in val} == {"valid"}

    def test_roboflows_project_category_is_no_class(self, tmp_path):
        document = writers.make_coco_document()
        document["categories"].insert(0, {"id": 0, "name": "pets", "supercategory": "none"})
        assert open_data(writers.write_coco(tmp_path, document=document)).all.class_ids == (1, 2)

    def test_paths_from_another_machine(self, tmp_path):
        document = writers.make_coco_document()
        for image in document["images"]:
            image["file_name"] = "C:\\Users\\me\\export\\" + image["file_name"]
        assert read_scene(writers.write_coco(tmp_path, document=document)) == SCENE

    def test_a_name_that_matches_two_images_is_not_guessed(self, tmp_path):
        file = writers.write_coco(tmp_path)
        shutil.copytree((tmp_path / "images").rename(tmp_path / "day"), tmp_path / "night")
        with pytest.raises(DataError, match=r"could be .*images option"):
            open_data(file)

    def test_a_file_of_the_same_name_in_another_split_does_not_match(self, tmp_path):
        for split in ("train", "val"):
            writers.write_coco(tmp_path / split)
        (tmp_path / "train/images/a.jpg").unlink()
        data = open_data(tmp_path)
        assert list(to_scene(data.split("train"))) == ["b b", "empty"]
        assert data.problems.get_count(Problem.MISSING) == 1

    def test_two_versions_of_the_labels_are_not_mixed(self, tmp_path):
        writers.write_coco(tmp_path)
        writers.write_coco(tmp_path, SCENE | {"a": []}, name="old.json")
        with pytest.raises(DataError, match=r"labels\.json and .*old\.json"):
            open_data(tmp_path)

    @pytest.mark.parametrize("key", ["image_id", "category_id"])
    def test_a_dangling_id(self, key, tmp_path):
        document = writers.make_coco_document()
        document["annotations"][2][key] = 77
        with pytest.raises(DataError, match=r"annotations\[2\].* id 77"):
            open_data(writers.write_coco(tmp_path, document=document))

    def test_labels_from_a_newer_release(self, tmp_path):
        document = writers.make_coco_document() | {"info": {"rcnn_edge": {"version": 2}}}
        with pytest.raises(DataError, match="newer release"):
            open_data(writers.write_coco(tmp_path, document=document))


class TestVoc:
    def test_xmin_of_0_and_decimals_are_ordinary(self, tmp_path):
        writers.write_voc(tmp_path)
        assert open_data(tmp_path).all[0].boxes[:, 0].tolist() == [0, 10.5]

    def test_parts_are_not_objects_and_difficult_is_kept(self, tmp_path):
        part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><difficult>1</difficult>"
        replace_in_file(writers.write_voc(tmp_path), "<object>", f"<object>{part}")
        dataset = open_data(tmp_path).all
        assert to_scene(dataset) == SCENE
        assert dataset.difficult.tolist() == [True, False, False]

    def test_a_stale_filename_and_a_size_of_zero(self, tmp_path):
        replace_in_file(
            replace_in_file(writers.write_voc(tmp_path), "a.jpg", "empty.jpg"), "<width>80", "<width>0"
        )
        assert read_scene(tmp_path) == SCENE

    def test_trainval_serves_as_train(self, tmp_path):
        writers.write_voc(tmp_path)
        write_text(tmp_path / "ImageSets/Main/trainval.txt", "a\nb b\ngone\n")
        write_text(tmp_path / "ImageSets/Main/test.txt", "empty\n")
        write_text(tmp_path / "ImageSets/Main/cat_test.txt", "a -1\n")
        data = open_data(tmp_path)
        assert {name: list(to_scene(data.split(name))) for name in data.split_indices} == {
            "train": ["a", "b b"],
            "test": ["empty"],
        }
        assert "gone" in data.problems.format_line(Problem.NO_LABEL_FILE)

    def test_an_image_without_a_file_is_not_used_as_background(self, tmp_path):
        writers.write_voc(tmp_path)
        write_image(tmp_path / "JPEGImages/todo.jpg")
        data = open_data(tmp_path)
        assert to_scene(data.all) == SCENE
        assert "todo.jpg" in data.problems.format_line(Problem.UNLABELLED)


class TestYolo:
    def test_label_studios_notes_are_not_coco(self, tmp_path):
        writers.write_images(tmp_path / "images", SCENE)
        writers.write_yolo_labels(tmp_path / "labels", SCENE)
        write_text(tmp_path / "classes.txt", "\n".join(writers.NAMES))
        write_text(
            tmp_path / "notes.json", json.dumps({"categories": [{"id": 0, "name": "cat"}], "info": {}})
        )
        assert read_scene(tmp_path) == SCENE

    def test_one_splits_directory_has_the_names_of_the_whole(self, tmp_path):
        writers.write_yolo(tmp_path)
        assert read_scene(tmp_path / "train") == SCENE

    def test_box_and_polygon_rows_mix(self, tmp_path):
        write_text(writers.write_yolo(tmp_path), "0 0.5 0.5 0.5 0.5\n0 0.1 0.9 0.5 0.2 0.75 0.5\n")
        assert read_scene(tmp_path)["a"] == [("cat", 20, 10, 60, 30), ("cat", 8, 8, 60, 36)]

    def test_pose_rows_give_their_box(self, tmp_path):
        write_text(writers.write_yolo(tmp_path), "0 0.5 0.5 0.5 0.5 0.1 0.1\n")
        replace_in_file(tmp_path / "data.yaml", "nc:", "kpt_shape: [1, 2]\nnc:")
        assert read_scene(tmp_path)["a"] == [("cat", 20, 10, 60, 30)]

    @pytest.mark.parametrize(
        "row", ["0 0,5 0,5 0,5 0,5", "0.0\t.5\t.5\t.5\t5e-1", "0,0.5,0.5,0.5,0.5", "0;0,5;0,5;0,5;0,5"]
    )
    def test_rows_as_other_programs_write_them(self, row, tmp_path):
        write_text(writers.write_yolo(tmp_path), row)
        assert read_scene(tmp_path)["a"] == [("cat", 20, 10, 60, 30)]

    @pytest.mark.parametrize(
        ("row", "cause"),
        [
            ("0 .5 .5 .5", "4 values"),
            ("0 .5 .5 .5 .5 37.5", "6 values"),
            ("2 .5 .5 .5 .5", "class 2"),
            ("0 40 20 8 8", "pixels"),
        ],
    )
    def test_bad_rows(self, row, cause, tmp_path):
        write_text(writers.write_yolo(tmp_path), f"\n{row}")
        with pytest.raises(DataError, match=rf"a\.txt, line 2: .*{cause}"):
            open_data(tmp_path)

    @pytest.mark.parametrize(
        "paths",
        [
            "train: ../train/images",
            "train: train/images\nval:\ntest: ../test/images",
            "path: ../pets\ntrain: [train/images]",
            "path: pets\ntrain: train\\images",
            "path: /content/datasets/other\ntrain: train/images",
            "train: /content/pets-1/train/images",
            "train: list.txt",
        ],
    )
    def test_paths_in_data_yaml(self, paths, tmp_path):
        writers.write_yolo(root := tmp_path / "pets")
        write_text(root / "list.txt", "".join(f"./train/images/{stem}.jpg\n" for stem in SCENE))
        assert read_scene(replace_in_file(root / "data.yaml", "train: ../train/images", paths)) == SCENE

    def test_a_failure_lists_the_paths_tried(self, tmp_path):
        writers.write_yolo(root := tmp_path / "pets")
        with pytest.raises(DataError) as error_info:
            open_data(replace_in_file(root / "data.yaml", "nc:", "val: ../gone/images\nnc:"))
        assert f"{tmp_path / 'gone/images'}, {root / 'gone/images'}" in str(error_info.value)

    def test_names_that_yaml_would_convert(self, tmp_path):
        writers.write_yolo(tmp_path)
        replace_in_file(tmp_path / "data.yaml", "[cat, café au lait]", "\n  0: no\n  1: 010")
        assert open_data(tmp_path).all.class_names == ("no", "010")

    def test_labels_that_are_missing_are_an_error_and_not_background(self, tmp_path):
        shutil.rmtree(writers.write_yolo(tmp_path).parent)
        with pytest.raises(DataError, match=r"no train image has a label file.*labels/a\.txt"):
            open_data(tmp_path)

    def test_one_split_without_labels_is_an_error_too(self, tmp_path):
        writers.write_yolo(tmp_path)
        writers.write_images(tmp_path / "valid/images", SCENE)
        with pytest.raises(DataError, match="no val image has a label file"):
            open_data(replace_in_file(tmp_path / "data.yaml", "nc:", "val: valid/images\nnc:"))

    def test_without_a_yaml_an_unlabelled_directory_is_not_background(self, tmp_path):
        writers.write_yolo(tmp_path)
        (tmp_path / "data.yaml").rename(tmp_path / "unused.bak")
        write_text(tmp_path / "classes.txt", "\n".join(writers.NAMES))
        write_image(tmp_path / "raw/later.jpg")
        assert read_scene(tmp_path) == SCENE

    def test_linked_images_keep_the_labels_beside_the_link(self, tmp_path):
        writers.write_yolo(root := tmp_path / "set")
        (root / "train/images").symlink_to((root / "train/images").rename(tmp_path / "store"))
        (root / "train/loop").symlink_to(root)
        assert read_scene(root) == SCENE


def test_cvat_shapes_give_their_enclosing_box(tmp_path):
    shapes = (
        '<box label="cat" xtl="30" ytl="15" xbr="50" ybr="25" rotation="90"/>'
        '<ellipse label="cat" cx="10" cy="10" rx="4" ry="2"/>'
        '<polygon label="cat" points="1,9;5,2;3,4"/><points label="cat" points="1,1"/>'
    )
    replace_in_file(writers.write_cvat(tmp_path, {"a": []}), "</image>", f"{shapes}</image>")
    assert read_scene(tmp_path)["a"] == [("cat", 35, 10, 45, 30), ("cat", 6, 8, 14, 12), ("cat", 1, 2, 5, 9)]


def test_labelme_circle_and_a_stale_path(tmp_path):
    shape = {"label": "cat", "shape_type": "circle", "points": [[20, 20], [23, 24]]}
    write_image(tmp_path / "a.png")
    write_image(tmp_path / "a (copy).png")
    write_text(tmp_path / "a.json", json.dumps({"shapes": [shape], "imagePath": "..\\a (copy).png"}))
    assert read_scene(tmp_path) == {"a": [("cat", 15, 15, 25, 25)]}


class TestCsv:
    def test_a_split_on_the_first_row_only_and_an_image_with_no_row(self, tmp_path):
        rows = "filename,class,xmin,ymin,xmax,ymax,split\na,cat,1,1,9,9,VALIDATE\na,cat,2,2,9,9,\n"
        data = open_data(write_text(writers.write_csv(tmp_path), rows))
        assert (list(data.split_indices), len(data.all.boxes)) == (["val"], 2)
        assert data.problems.get_count(Problem.UNLABELLED) == 2

    @pytest.mark.parametrize(
        "content",
        [
            "My labels;;\n\nFile Name;Class;XMin;YMin;X_Max;Y max\n;;;;;\na.jpg;cat;1,5;2,125;30;40;\n",
            "sep=\t\nlabel\tymax\txmax\tymin\txmin\timage\n cat \t40\t30\t2.125\t1.5\timages\\a.jpg\n",
            'filename,width,height,class,xmin,ymin,xmax,ymax\n"a.jpg",80,40,cat,"1,5","2,125",30,40.0\n',
            "filename,class,xmin,ymin,xmax,ymax,width,height\na,cat,1.5,2.125,30,40,28.5,38\n",
        ],
    )
    def test_as_spreadsheets_save_it(self, content, tmp_path):
        write_text(writers.write_csv(tmp_path, {"a": []}), content)
        assert read_scene(tmp_path) == {"a": [("cat", 1.5, 2.12, 30, 40)]}

    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            (
                "filename;class;xmin;ymin;xmax;ymax\na.jpg;cat;1;2;1.024;30",
                "line 2: xmax 1.024 may be thousands",
            ),
            ("filename,class,xmin,ymin,xmax,ymax\na.jpg,cat,1,5,2,30,40", "line 2: 7 values"),
            ("filename,kind,xmin,ymin,xmax,ymax\n", "line 1: no column class"),
        ],
    )
    def test_what_is_ambiguous_is_rejected(self, content, cause, tmp_path):
        write_text(writers.write_csv(tmp_path), content)
        with pytest.raises(DataError, match=cause):
            open_data(tmp_path)
