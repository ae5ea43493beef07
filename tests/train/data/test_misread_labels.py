"""Fields and layouts that change a box, its image or its split."""

import json
import shutil
from urllib.parse import quote

import pytest

from rcnn_train.data import DataError, NoLabelsError, open_data
from rcnn_train.data.problems import Problem
from tests.train.data import writers
from tests.train.data.writers import SCENE, WRITERS, to_scene, write_image, write_text

CSV_HEADER = "filename,class,xmin,ymin,xmax,ymax"
CENTRAL_BOX = ("cat", 20, 10, 60, 30)


def read_scene(path, images=None):
    return to_scene(open_data(path, images).all)


def count_problems(data):
    return {kind: data.problems.get_count(kind) for kind in data.problems.locations}


def list_split_stems(data):
    return {name: sorted(to_scene(data.split(name))) for name in data.split_indices}


def write_table(root, image_names, rows, header=CSV_HEADER, name="labels.csv"):
    for image_name in image_names:
        write_image(root / image_name)
    return write_text(root / name, "\n".join([header, *rows]))


class TestShapes:
    @pytest.mark.parametrize(
        ("segmentation", "expected"), [([], (35, 10, 45, 30)), ([[30, 15, 50, 15, 50, 25]], (30, 15, 50, 25))]
    )
    def test_coco_rotation_applies_only_to_rectangles(self, segmentation, expected, tmp_path):
        document = writers.make_coco_document({"a": [("cat", 30, 15, 50, 25)]})
        document["annotations"][0] |= {"attributes": {"rotation": 270.0}, "segmentation": segmentation}
        assert read_scene(writers.write_coco(tmp_path, document=document))["a"] == [("cat", *expected)]

    def test_a_class_whose_boxes_are_all_crowds_is_reported(self, tmp_path):
        document = writers.make_coco_document()
        for annotation in document["annotations"][:2]:
            annotation["iscrowd"] = 1
        problems = open_data(writers.write_coco(tmp_path, document=document)).problems
        assert problems.locations == {Problem.ONLY_CROWDS: {"café au lait": 1}}

    def test_voc_rotation(self, tmp_path):
        file = writers.write_voc(tmp_path, {"a": [("cat", 30, 15, 50, 25)]})
        rotation = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
        write_text(file, file.read_text().replace("</object>", f"{rotation}</object>"))
        assert read_scene(tmp_path)["a"] == [("cat", 35, 10, 45, 30)]

    def test_labelme_merges_shapes_with_the_same_label_and_group_id(self, tmp_path):
        rows = [("cat", 0, 0), ("dog", 0, 10), ("cat", 0, 20), ("cat", None, 30), ("cat", None, 40)]
        shapes = [
            {"label": name, "group_id": group_id, "points": [[x, 5], [x + 5, 9]]}
            for name, group_id, x in rows
        ]
        write_image(tmp_path / "a.jpg")
        write_text(tmp_path / "a.json", json.dumps({"shapes": shapes, "imagePath": "a.jpg"}))
        assert [(name, x1, x2) for name, x1, _, x2, _ in read_scene(tmp_path)["a"]] == [
            ("cat", 0, 25),
            ("dog", 10, 15),
            ("cat", 30, 35),
            ("cat", 40, 45),
        ]

    def test_csv_fractions_may_exceed_1(self, tmp_path):
        data = open_data(write_table(tmp_path, ["a.jpg"], ["a.jpg,cat,.25,.25,1.02,.75"]))
        assert to_scene(data.all) == {"a": [("cat", 20, 10, 80, 30)]}
        assert count_problems(data) == {Problem.FRACTIONS: 1, Problem.CLIPPED: 1}

    def test_fractions_among_pixels_are_reported(self, tmp_path):
        data = open_data(write_table(tmp_path, ["a.jpg"], ["a.jpg,cat,.1,.1,.5,.5", "a.jpg,cat,20,10,60,30"]))
        assert (to_scene(data.all), count_problems(data)) == ({"a": [CENTRAL_BOX]}, {Problem.SUBPIXEL: 1})

    def test_fractions_in_a_pixel_format_are_rejected(self, tmp_path):
        with pytest.raises(DataError, match="in pixels"):
            open_data(writers.write_coco(tmp_path, {"a": [("cat", 0.1, 0.1, 1.02, 0.5)]}))


class TestYolo:
    @pytest.mark.parametrize(
        "suffix",
        [
            ".9",
            "17",
            ".9 1",
            ".9 17",
            ".4 .4 2",
            ".4 .4 2 0 0 0",
            ".4 .4 .6 .6",
            ".4 .4 .9 .6 .6 .8 .1 .1 .2 .7",
        ],
    )
    def test_values_after_a_box(self, suffix, tmp_path):
        write_text(writers.write_yolo(tmp_path, {"a": []}), f"0 .5 .5 .25 .25 {suffix}")
        data = open_data(tmp_path)
        assert to_scene(data.all) == {"a": [("cat", 30, 15, 50, 25)]}
        assert count_problems(data) == {Problem.EXTRA_VALUES: 1}

    @pytest.mark.parametrize("suffix", ["", ".9", "17", ".9 17"])
    def test_values_after_a_polygon(self, suffix, tmp_path):
        write_text(writers.write_yolo(tmp_path, {"a": []}), f"0 .25 .25 .75 .25 .75 .75 .25 .75 {suffix}")
        assert read_scene(tmp_path) == {"a": [CENTRAL_BOX]}

    def test_a_row_that_fits_a_polygon_and_a_pose_is_reported(self, tmp_path):
        write_text(writers.write_yolo(tmp_path), "0 .5 .6 .4 .4 .4 .5 .6 .6")
        assert count_problems(open_data(tmp_path)) == {Problem.AMBIGUOUS_ROWS: 1}

    def test_a_triangle_at_the_edge_is_a_polygon_among_polygons(self, tmp_path):
        file = write_text(writers.write_yolo(tmp_path), "0 .5 .5 .2 .2 .9 1")
        write_text(file.with_name("b b.txt"), "0 .25 .25 .75 .25 .75 .75 .25 .75")
        assert read_scene(tmp_path)["a"] == [("cat", 16, 8, 72, 40)]

    def test_comments_in_a_class_list(self, tmp_path):
        writers.write_darknet(tmp_path)
        write_text(tmp_path / "obj.names", "# my classes\n\ncat  # 0\n# drinks\ncafé au lait\n#1 screw\n")
        data = open_data(tmp_path)
        assert data.all.class_names == (*writers.NAMES, "#1 screw")
        assert count_problems(data) == {Problem.HASH_NAME: 1}

    @pytest.mark.parametrize(
        "content",
        [
            "names: {0: a, 1: b, 1: c}",
            "names: {0: a, 1: b, 01: c}",
            "names: [a]\nnames: [b]",
            "names: [a]\nNames: [b]",
        ],
    )
    def test_a_repeated_yaml_key_is_rejected(self, content, tmp_path):
        with pytest.raises(DataError, match="twice"):
            open_data(write_text(tmp_path / "data.yaml", content))

    @pytest.mark.parametrize("prefix", ["", "0a1b2c3d-"])
    def test_label_studios_file_names(self, prefix, tmp_path):
        directory = writers.write_yolo(tmp_path, {"café 1": [CENTRAL_BOX]}).parent
        (directory / "café 1.txt").rename(directory / f"{prefix}{quote('café 1')}.txt")
        data = open_data(tmp_path)
        assert (to_scene(data.all), count_problems(data)) == ({"café 1": [CENTRAL_BOX]}, {})

    @pytest.mark.parametrize(
        ("config_name", "config", "entry_directory", "label_directory"),
        [
            (
                "obj.data",
                "train = data/train.txt\nnames = data/obj.names",
                "obj_train_data",
                "obj_train_data",
            ),
            ("data.yaml", "train: train.txt\nnames: [cat, café au lait]", "images/train", "labels/train"),
        ],
    )
    def test_cvats_export_without_images(
        self, config_name, config, entry_directory, label_directory, tmp_path
    ):
        root, scene = tmp_path / "export", SCENE | {"gone": [CENTRAL_BOX]}
        write_text(root / config_name, config)
        write_text(root / "obj.names", "\n".join(writers.NAMES))
        write_text(root / "train.txt", "".join(f"data/{entry_directory}/{stem}.jpg\n" for stem in scene))
        writers.write_yolo_labels(root / label_directory, scene)
        writers.write_images(tmp_path / "photos", SCENE)
        data = open_data(root, tmp_path / "photos")
        assert (to_scene(data.split("train")), count_problems(data)) == (SCENE, {Problem.MISSING: 1})
        with pytest.raises(DataError, match="images option"):
            open_data(root)

    def test_a_mask_does_not_get_the_labels_of_its_image(self, tmp_path):
        writers.write_yolo(tmp_path)
        (tmp_path / "train/images/a.jpg").unlink()
        write_image(tmp_path / "train/masks/a.png")
        assert sorted(read_scene(tmp_path / "train")) == ["b b", "empty"]


class TestCvatTracks:
    @staticmethod
    def write_tracks(root, tasks, frames, image_names):
        """`tasks` are (mode, size, extra XML), and `frames` are (task index, frame number) of each box."""
        meta = "".join(
            f"<task><id>{index}</id><mode>{mode}</mode><size>{size}</size>{extra}</task>"
            for index, (mode, size, extra) in enumerate(tasks)
        )
        meta = f"<project><tasks>{meta}</tasks></project>" if len(tasks) > 1 else meta
        tracks = "".join(
            f'<track label="cat" task_id="{index}">'
            f'<box frame="{frame}" outside="0" xtl="20" ytl="10" xbr="60" ybr="30"/></track>'
            for index, frame in frames
        )
        for name in image_names:
            write_image(root / "images" / f"{name}.png")
        return write_text(root / "annotations.xml", f"<annotations><meta>{meta}</meta>{tracks}</annotations>")

    def test_a_frame_of_an_image_task_is_an_index(self, tmp_path):
        names = ["frame_000001", "frame_000002", "frame_000003"]
        data = open_data(self.write_tracks(tmp_path, [("annotation", 3, "")], [(0, 1)], names))
        assert to_scene(data.all) == {names[0]: [], names[1]: [CENTRAL_BOX], names[2]: []}
        assert count_problems(data) == {Problem.FRAME_ORDER: 1}

    @pytest.mark.parametrize("names", ["bd", "abcd"])
    def test_start_frame_and_step(self, names, tmp_path):
        task = "annotation", 2, "<start_frame>1</start_frame><frame_filter>step=2</frame_filter>"
        assert read_scene(self.write_tracks(tmp_path, [task], [(0, 3)], names)) == {
            "b": [],
            "d": [CENTRAL_BOX],
        }

    def test_a_project_numbers_frames_within_each_subset(self, tmp_path):
        train, val = "<subset>Train</subset>", "<subset>Validation</subset>"
        tasks = [("interpolation", 2, train), ("annotation", 2, train), ("interpolation", 1, val)]
        names = ["Train/frame_000000", "Train/frame_000001", "Train/a", "Train/b", "Validation/frame_000000"]
        data = open_data(self.write_tracks(tmp_path, tasks, [(0, 0), (1, 3)], names))
        expected = {"frame_000000": [CENTRAL_BOX], "frame_000001": [], "a": [], "b": [CENTRAL_BOX]}
        assert to_scene(data.split("train")) == expected
        assert to_scene(data.split("val")) == {"frame_000000": []}

    @pytest.mark.parametrize(
        ("tasks", "names", "cause"),
        [
            ([("annotation", 3, "")], "ab", "has 3 images, but 2"),
            ([("annotation", 2, "")], ["9", "10"], "orders differ"),
            ([("annotation", 1, "")] * 2, "ab", "share the subset"),
            ([("interpolation", 2, "")], ["frame_000001", "frame_000002"], "start_number 0"),
        ],
    )
    def test_an_uncertain_mapping_is_rejected(self, tasks, names, cause, tmp_path):
        with pytest.raises(DataError, match=cause):
            open_data(self.write_tracks(tmp_path, tasks, [(0, 0)], names))


class TestImageMatching:
    @pytest.mark.parametrize(
        ("missing_name", "image_names", "labelled_name"),
        [
            ("day/a.jpg", ["night/a.jpg"], "night/a.jpg"),
            ("day/a.jpg", ["night/a.jpg", "night/b.jpg"], "night/b.jpg"),
            ("C:\\set\\day\\a.jpg", ["night/a.jpg", "night/b.jpg"], "C:\\set\\night\\b.jpg"),
            ("day/a.jpg", ["a.jpg"], "a.jpg"),
            ("a.png", ["a.jpg"], "a.jpg"),
            ("a.jpg", ["previews/a.jpg", "images/b.jpg"], "b.jpg"),
        ],
    )
    def test_a_missing_images_labels_go_to_no_other_file(
        self, missing_name, image_names, labelled_name, tmp_path
    ):
        rows = [f"{missing_name},dog,1,1,9,9", f"{labelled_name},cat,20,10,60,30"]
        data = open_data(write_table(tmp_path, image_names, rows))
        assert list(to_scene(data.all).values()) == [[CENTRAL_BOX]]
        assert data.problems.get_count(Problem.MISSING) == 1

    @pytest.mark.parametrize(
        "write",
        [
            writers.write_coco,
            writers.write_voc,
            writers.write_cvat,
            writers.write_label_studio,
            writers.write_kitti,
        ],
    )
    def test_a_missing_images_labels_go_to_no_other_data_set(self, write, tmp_path):
        write(tmp_path / "day")
        write(tmp_path / "night", {"a": [CENTRAL_BOX]})
        next((tmp_path / "day").rglob("a.jpg")).unlink()
        data = open_data(tmp_path)
        assert (to_scene(data.all), count_problems(data)) == (
            SCENE | {"a": [CENTRAL_BOX]},
            {Problem.MISSING: 1},
        )

    @pytest.mark.parametrize("prefix", ["/data/upload/1/ab12cd34-", "images/", "/home/bob/photos/"])
    def test_images_of_one_declared_directory_may_be_sorted_into_several(self, prefix, tmp_path):
        rows = [f"{prefix}{name}.jpg,cat,1,1,9,9" for name in "ab"]
        data = open_data(write_table(tmp_path, ["photos/cats/a.jpg", "photos/dogs/b.jpg"], rows))
        assert (list(to_scene(data.all)), data.problems.get_count(Problem.INEXACT_MATCH)) == (["a", "b"], 2)

    def test_a_date_is_not_an_upload_prefix(self, tmp_path):
        rows = [f"{name}.jpg,cat,1,1,9,9" for name in ("20240115-001", "b")]
        data = open_data(write_table(tmp_path, ["001.jpg", "b.jpg"], rows))
        assert (list(to_scene(data.all)), data.problems.get_count(Problem.MISSING)) == (["b"], 1)

    def test_two_names_that_match_one_file_equally_are_both_skipped(self, tmp_path):
        rows = [f"{name},cat,1,1,9,9" for name in ("day/a.jpg", "night/a.jpg", "day/b.jpg")]
        data = open_data(write_table(tmp_path, ["images/a.jpg", "images/b.jpg"], rows))
        assert (list(to_scene(data.all)), data.problems.get_count(Problem.AMBIGUOUS_IMAGE)) == (["b"], 2)

    def test_voc_labels_go_to_neither_a_mask_nor_a_stale_filename(self, tmp_path):
        file = writers.write_voc(tmp_path)
        write_text(file, file.read_text("utf-8").replace("a.jpg", "empty.jpg"))
        (tmp_path / "JPEGImages/a.jpg").unlink()
        write_image(tmp_path / "SegmentationClass/a.png")
        assert read_scene(tmp_path) == {"b b": SCENE["b b"], "empty": []}

    @pytest.mark.parametrize(
        ("name", "problems"),
        [("https://example.com/x/a%20b.jpg?key=1", {}), ("a b.png", {Problem.INEXACT_MATCH: 1})],
    )
    def test_urls_match_and_another_suffix_is_reported(self, name, problems, tmp_path):
        data = open_data(write_table(tmp_path, ["images/a b.jpg"], [f"{name},cat,20,10,60,30"]))
        assert (to_scene(data.all), count_problems(data)) == ({"a b": [CENTRAL_BOX]}, problems)


class TestSplitNames:
    @pytest.mark.parametrize(
        ("directories", "expected", "problems"),
        [
            (("beaker", "test_tube"), {"unsplit": ["0", "1"]}, {}),
            (("train/test_tube", "val/test_tube"), {"train": ["0"], "val": ["1"]}, {}),
            (("helmet_train", "helmet_val"), {"train": ["0"], "val": ["1"]}, {}),
            (("train2017", "test_images"), {"train": ["0"], "test": ["1"]}, {}),
            (("day", "night_test"), {"unsplit": ["0", "1"]}, {Problem.NOT_A_SPLIT: 1}),
        ],
    )
    def test_directories(self, directories, expected, problems, tmp_path):
        for index, directory in enumerate(directories):
            writers.write_labelme(tmp_path / directory, {str(index): [("test tube", 1, 1, 9, 9)]})
        data = open_data(tmp_path)
        assert (list_split_stems(data), count_problems(data)) == (expected, problems)

    def test_an_unknown_name_does_not_inherit_the_files_split(self, tmp_path):
        rows = ["a.jpg,cat,1,1,9,9,train", "b.jpg,cat,1,1,9,9,holdout"]
        data = open_data(write_table(tmp_path, ["a.jpg", "b.jpg"], rows, f"{CSV_HEADER},split", "train.csv"))
        assert list_split_stems(data) == {"train": ["a"], "unsplit": ["b"]}
        assert "holdout" in data.problems.format_line(Problem.UNKNOWN_SPLIT)


class TestFiles:
    @pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
    @pytest.mark.parametrize("write", WRITERS)
    def test_windows_encodings(self, write, encoding, tmp_path):
        write(tmp_path)
        for file in tmp_path.rglob("*.*"):
            if file.suffix != ".jpg":
                file.write_bytes(file.read_text("utf-8").encode(encoding))
        data = open_data(tmp_path)
        assert to_scene(data.all) == SCENE
        is_detected = encoding == "cp1252" and write is not writers.write_labelme  # That writes \u escapes.
        assert list(data.problems.locations) == [Problem.CODE_PAGE] * is_detected

    @pytest.mark.parametrize("encoding", ["GB2312", "Shift_JIS"])
    def test_an_xml_declaration_gives_the_encoding(self, encoding, tmp_path):
        file = writers.write_voc(tmp_path, {"a": [("猫", 1, 1, 9, 9)]})
        file.write_bytes(
            f'<?xml version="1.0" encoding="{encoding}"?>{file.read_text("utf-8")}'.encode(encoding)
        )
        assert open_data(tmp_path).all.class_names == ("猫",)

    @pytest.mark.parametrize(
        ("write", "name", "content"),
        [
            (writers.write_yolo, "extra/labels/c.txt", "0 .5 .5 .1 .1"),
            (writers.write_yolo, "more/data.yaml", "names: [dog]"),
            (writers.write_voc, "Annotations/c.xml", "<labels/>"),
            (writers.write_labelme, "c.json", "{}"),
            (writers.write_csv, "more.csv", "file,x,y,width,height\n"),
            (writers.write_coco, "via.json", '{"a": {"shape_attributes": {}}}'),
        ],
    )
    def test_a_label_file_that_is_not_read_is_named(self, write, name, content, tmp_path):
        write(tmp_path)
        write_text(tmp_path / "report.json" if write is writers.write_coco else tmp_path / "notes.txt", "{}")
        file = write_text(tmp_path / name, content)
        (location,) = open_data(tmp_path).problems.locations[Problem.SKIPPED_FILE]
        assert location.startswith(str(file))

    def test_coco_files_of_other_tasks_are_named(self, tmp_path):
        shutil.copy(writers.write_coco(tmp_path, name="instances_a.json"), tmp_path / "labels_b.json")
        assert "labels_b.json" in open_data(tmp_path).problems.format_line(Problem.SKIPPED_FILE)

    @pytest.mark.parametrize(
        ("name", "content", "format_name"),
        [
            (
                "a.json",
                '[{"image": "a.jpg", "annotations": [{"label": "a", "coordinates": {}}]}]',
                "Create ML",
            ),
            ("a.json", '{"categories": {}, "items": [{"annotations": []}]}', "Datumaro"),
            ("a.json", '{"objects": [{"classTitle": "cat"}]}', "Supervisely"),
            ("a.txt", "10 10 30 10 30 30 10 30 small-vehicle 0\n", "DOTA"),
            ("a.txt", "684,8,273,116,1,4,0,0\n", "VisDrone"),
            ("0000.txt", "0 1 Car 0 0 -1.7 29 16 45 29 2 1.8 4.4 -4.5 1.8 13.4 -2.1\n", "KITTI tracking"),
            ("train.tfrecord", "\0" * 12, "TFRecord"),
        ],
    )
    def test_a_known_format_without_a_reader_is_named(self, name, content, format_name, tmp_path):
        write_image(tmp_path / "a.jpg")
        for path in (write_text(tmp_path / name, content), tmp_path):
            with pytest.raises(NoLabelsError, match=f"not supported: {format_name}"):
                open_data(path)
