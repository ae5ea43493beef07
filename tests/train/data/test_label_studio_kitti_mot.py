import json

import pytest

from rcnn_train.data import DataError, open_data
from rcnn_train.data.problems import Problem
from tests.train.data import writers
from tests.train.data.writers import SCENE, make_label_studio_task, to_scene, write_image, write_text

BOX = ("cat", 20, 10, 60, 30)


def open_tasks(root, tasks):
    writers.write_images(root / "images", SCENE)
    write_text(root / "export.json", json.dumps(tasks))
    return open_data(root)


class TestLabelStudio:
    @pytest.mark.parametrize(
        ("value", "expected"),
        [
            # 20x10 pixels at (40, 10), rotated clockwise about that corner.
            ({"x": 50, "y": 25, "width": 25, "height": 25, "rotation": 90}, (30, 10, 40, 30)),
            ({"x": 50, "y": 50, "radiusX": 10, "radiusY": 10, "rotation": 90}, (36, 12, 44, 28)),
            ({"points": [[25, 25], [75, 50], [50, 75]]}, (20, 10, 60, 30)),
        ],
    )
    def test_shapes_whose_label_is_a_second_result(self, value, expected, tmp_path):
        task = make_label_studio_task("a", [BOX])
        (result,) = results = task["annotations"][0]["result"]
        results[:] = [result | {"value": value}, result | {"value": value | {"labels": ["cat"]}}]
        data = open_tasks(tmp_path, [task])
        assert (to_scene(data.all), data.problems.locations) == ({"a": [("cat", *expected)]}, {})

    def test_json_min(self, tmp_path):
        records = []
        for stem, boxes in SCENE.items():
            regions = [
                result["value"] for result in make_label_studio_task(stem, boxes)["annotations"][0]["result"]
            ]
            image = f"/data/local-files/?d=export/{stem}.jpg"
            records.append({"id": stem, "image": image, "label": regions, "annotation_id": 1, "lead_time": 2})
        assert to_scene(open_tasks(tmp_path, records).all) == SCENE

    @pytest.mark.parametrize("fields", [{"updated_at": "2025"}, {"ground_truth": True, "updated_at": "2023"}])
    def test_the_ground_truth_or_the_latest_annotation_is_used(self, fields, tmp_path):
        task = make_label_studio_task("a", [BOX])
        task["annotations"][0] |= fields
        task["annotations"].append({"result": [], "updated_at": "2024"})
        task["annotations"].append({"result": [], "updated_at": "2026", "was_cancelled": True})
        data = open_tasks(tmp_path, [task])
        assert to_scene(data.all) == {"a": [BOX]}
        assert list(data.problems.locations) == [Problem.SEVERAL_ANNOTATIONS]

    def test_a_task_with_only_predictions_is_not_background(self, tmp_path):
        task = make_label_studio_task("empty", [BOX])
        task["predictions"], task["annotations"] = task["annotations"], []
        data = open_tasks(tmp_path, [make_label_studio_task("a", [BOX]), task])
        assert (to_scene(data.all), list(data.problems.locations)) == ({"a": [BOX]}, [Problem.UNLABELLED])

    def test_two_uploads_with_one_original_name_are_skipped(self, tmp_path):
        tasks = [make_label_studio_task(stem, [BOX]) for stem in ("a", "a", "empty")]
        tasks[1]["data"]["image"] = "/data/upload/3/ffffffff-a.jpg"
        data = open_tasks(tmp_path, tasks)
        assert (list(to_scene(data.all)), data.problems.get_count(Problem.AMBIGUOUS_IMAGE)) == (["empty"], 2)

    def test_a_malformed_value_names_its_task(self, tmp_path):
        task = make_label_studio_task("a", [BOX]) | {"id": 17}
        task["annotations"][0]["result"][0]["value"]["width"] = None
        with pytest.raises(DataError, match="task 17: width is missing"):
            open_tasks(tmp_path, [task])


class TestKitti:
    def test_the_official_layout(self, tmp_path):
        scene = {"0": [BOX, ("DontCare", 1, 1, 9, 9)], "1": [("dog", 1, 1, 9, 9)], "2": [BOX]}
        writers.write_kitti(tmp_path / "training", scene)
        for directory in ("training/image_3", "testing/image_2"):
            writers.write_images(tmp_path / directory, scene)
        (tmp_path / "training/image_2/2.jpg").unlink()
        write_text(tmp_path / "training/calib/0.txt", "P0:" + " 7.07e+02" * 12)
        for name, content in {"train": "0\n2", "val": "1", "test": "0\n1"}.items():
            write_text(tmp_path / f"ImageSets/{name}.txt", content)
        data = open_data(tmp_path)
        assert {name: len(indices) for name, indices in data.split_indices.items()} == {"train": 1, "val": 1}
        assert {sample.path.parent for sample in data.all} == {tmp_path / "training/image_2"}
        assert to_scene(data.all)["0"] == [BOX, ("cat", 1, 1, 9, 9), ("dog", 1, 1, 9, 9)]
        assert data.all[0].crowd.tolist() == [False, True, True]
        assert list(data.problems.locations) == [Problem.MISSING]

    @pytest.mark.parametrize(
        ("row", "cause"),
        [("cat 0 0 0 1 1 9 9", "8 values"), ("class 2 0 0 0 1 1 9 9" + " 0" * 7, "truncated")],
    )
    def test_bad_rows(self, row, cause, tmp_path):
        write_text(writers.write_kitti(tmp_path), row)
        with pytest.raises(DataError, match=rf"a\.txt, line 1: {cause}"):
            open_data(tmp_path)


class TestMot:
    @staticmethod
    def write_sequence(root, content, stems=("000001", "000002")):
        writers.write_images(root / "img1", stems)
        return write_text(root / "gt/gt.txt", content)

    @pytest.mark.parametrize(
        "content",
        [
            "2,7,20.5,10,39.5,20,1,-4.15,-7.35,0\n",
            "2 7 20.5 10 39.5 20\n",
            "\ufeffsep=;\r\nYard 2;;\r\nFrame;ID;Left;Top;W;H\r\n;;;\r\n2;7;20,5;10;39,5;20;1;1;0,8;;\r\n",
            '"2","7","20.5","10","39.5","20","1","1","1"\n',
        ],
    )
    def test_rows_as_tools_and_spreadsheets_write_them(self, content, tmp_path):
        file = self.write_sequence(tmp_path, content)
        for data in (open_data(tmp_path), open_data(file)):
            assert to_scene(data.all) == {"000001": [], "000002": [("pedestrian", 20.5, 10, 60, 30)]}
            assert not data.problems.locations

    def test_flags_classes_and_sequences(self, tmp_path):
        rows = [(1, 1, 1), (1, 1, 0), (0, 7, 1), (0, 3, 1)]
        content = "".join(f"1,1,{x},5,9,9,{row[0]},{row[1]},{row[2]}\n" for x, row in enumerate(rows))
        for directory in ("train/a", "train/b", "val/c"):
            self.write_sequence(tmp_path / directory, content)
        write_text(tmp_path / "train/a/det/det.txt", "1,-1,5,5,9,9,0.9\n")
        data = open_data(tmp_path)
        assert data.all.class_names == ("pedestrian",)
        assert (data.all[0].crowd.tolist(), data.all[0].difficult.tolist()) == ([0, 0, 1], [0, 1, 0])
        assert data.split("train").video_ids.tolist() == [0, 0, 1, 1]
        assert set(data.problems.locations) == {Problem.EXCLUDED, Problem.SKIPPED_FILE}

    def test_class_names_and_frames_from_0_in_a_separate_directory(self, tmp_path):
        file = write_text(tmp_path / "export/gt/gt.txt", "1,1,20,10,40,20,1,2,0.0\n")
        write_text(file.with_name("labels.txt"), "dog\ncat\n")
        writers.write_images(tmp_path / "frames", ["frame_000000", "frame_000001"])
        data = open_data(tmp_path / "export", tmp_path / "frames")
        assert to_scene(data.all) == {"frame_000000": [BOX], "frame_000001": []}
        assert (data.all.difficult.tolist(), list(data.problems.locations)) == (
            [False],
            [Problem.FRAME_ORDER],
        )

    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            ("1,1,5,5,9", "5 values"),
            ("1,1,5,5,9,9,1,14,1", "class 14"),
            ("frame,x,y,w,h,id", "the first columns"),
        ],
    )
    def test_bad_rows(self, content, cause, tmp_path):
        with pytest.raises(DataError, match=rf"gt\.txt, line 1: {cause}"):
            open_data(self.write_sequence(tmp_path, content))

    def test_an_invalid_image_directory_names_its_file(self, tmp_path):
        write_text(tmp_path / "seqinfo.ini", "[Sequence]\nimDir=img\x001")
        with pytest.raises(DataError, match=r"seqinfo\.ini: imDir"):
            open_data(self.write_sequence(tmp_path, "1,1,5,5,9,9"))

    def test_a_real_sequence(self, data, tmp_path):
        for number in (1, 2):
            write_image(tmp_path / f"{number:06d}.jpg", (640, 480))
        rows = [line.split(",") for line in (data / "mot15/TUD-Campus/gt.txt").read_text().split()]
        dataset = open_data(data / "mot15/TUD-Campus", tmp_path).all
        assert dataset.box_counts.tolist() == [sum(row[0] == frame for row in rows) for frame in "12"]
        assert dataset.boxes[0].tolist() == [399, 182, 520, 411]
