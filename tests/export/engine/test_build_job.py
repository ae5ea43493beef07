"""Builds on a device, with the fake TensorRT: validation, checks and cleanup."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import cv2
import onnx
import psutil
import pytest

from rcnn_edge import build_engine
from rcnn_export.engine import build_job, targets
from rcnn_export.engine.build_job import BuildJob, build_engine_file
from rcnn_export.engine.plan_builder import build_plan
from rcnn_runtime import Detector
from rcnn_runtime.backends.tensorrt import plugins
from rcnn_runtime.backends.tensorrt.library import load_library
from rcnn_runtime.backends.tensorrt.runner import Runner
from rcnn_runtime.errors import BackendError, RcnnError
from rcnn_runtime.graph import transforms
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import Model
from rcnn_runtime.system.cache import find_entry, read_entry, store_entry
from rcnn_train.data import open_data
from tests.runtime.backends.tensorrt.fixtures import SIZE, make_frames, run_build_only


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"precision": "int8"}, "precision must be fp16 or fp32, not 'int8'"),
        ({"batch": 0}, "from 1 to 64 frames, not 0"),
        ({"batch": 65}, "from 1 to 64 frames, not 65"),
        ({"batch": 3, "size": Size(16384, 16384)}, "too large for TensorRT: lower --batch or --size"),
        ({"target": "sm87"}, "For a Jetson or a data-centre GPU, run rcnn build on the device"),
        ({"target": "orin"}, "--target takes sm75, sm80, sm86, sm89, sm120, sm121"),
        ({"target": "sm86", "dataset": ()}, "--data runs the engine"),
        ({"target": "sm86", "device": "cuda:1"}, "takes no --device"),
        ({"device": "cpu"}, "NVIDIA GPUs only"),
        ({"out": "model.onnx"}, r"must be a file that ends in \.engine"),
        ({"config": {"rpn_pre_nms_top_n_test": 6145}}, "rpn_pre_nms_top_n_test: .* 6144"),
    ],
)
def test_an_impossible_request_is_rejected_before_any_build(
    emulator, tiny_onnx, tmp_path, read_stderr, options, reason
):
    model, out = Model.find(tiny_onnx, config=options.pop("config", None)), options.pop("out", "x.engine")
    with pytest.raises(RcnnError, match=reason):
        build_engine_file(model, tmp_path / out, **options)
    assert "Building" not in read_stderr() and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "reason"),
    [(transforms.inline_functions, "without --inline"), (transforms.convert_to_fp16, "is fp16")],
)
def test_a_graph_that_cannot_give_the_engine_is_rejected(emulator, tiny_onnx, tmp_path, change, reason):
    graph = load_graph(Model.find(tiny_onnx))
    change(graph)
    onnx.save(graph, tmp_path / "changed.onnx")
    with pytest.raises(BackendError, match=reason):
        BuildJob.from_model(Model.find(tmp_path / "changed.onnx"), precision="fp32")


def test_the_size_is_the_one_given_then_the_files_then_the_configs(emulator, tiny_onnx, tmp_path):
    graph = load_graph(Model.find(tiny_onnx))
    transforms.fix_input_shape(graph, Size(64, 48))
    onnx.save(graph, tmp_path / "fixed.onnx")
    fixed = Model.find(tmp_path / "fixed.onnx")
    jobs = (
        BuildJob.from_model(fixed, size=SIZE),
        BuildJob.from_model(fixed),
        BuildJob.from_model(Model.find(tiny_onnx)),
    )
    assert [job.metadata.frame_size for job in jobs] == [SIZE, (64, 48), (160, 96)]


def test_a_split_build_never_replaces_a_directory_with_other_files(tiny_split):
    with pytest.raises(RcnnError, match="contains other files"):
        build_engine_file(Model.find(tiny_split), tiny_split)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("crash", r"build failed: it crashed \(status 134\): terminate called"),
        ("anchors", "its Propose plugin did not run with the model's settings"),  # Only once it is reloaded.
    ],
)
def test_a_failed_build_leaves_the_old_engine(
    emulator, engines, tiny_onnx, tmp_path, monkeypatch, fault, reason
):
    out = tmp_path / "x.engine"
    out.write_bytes(old := engines("fp32").read_bytes())
    monkeypatch.setenv("FAKE_TENSORRT_FAULT", fault)
    with pytest.raises(BackendError, match=reason):
        build_engine_file(Model.find(tiny_onnx), out)
    assert (out.read_bytes(), list(tmp_path.iterdir())) == (old, [out])


def test_a_failed_automatic_build_is_not_repeated_at_the_next_start(
    emulator, tiny_onnx, tmp_path, monkeypatch
):
    def fail_build(*_, **__):
        attempts.append(1)
        raise BackendError("out of memory")

    def open_detector(**options):
        with pytest.raises(BackendError, match="out of memory") as caught:
            Detector(tiny_onnx, backend="tensorrt", **options)
        return str(caught.value), len(attempts)

    attempts = []
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path))
    monkeypatch.setattr(BuildJob, "write_engine", fail_build)
    assert open_detector() == ("out of memory", 1)
    message, count = open_detector()
    assert count == 1 and open_detector(precision="fp32")[1] == 2
    Path(re.search(r"delete (.*) to try again", message)[1]).unlink()
    assert open_detector()[1] == 3
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert open_detector()[1] == 4


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_build_leaves_no_process_and_no_file(emulator, tiny_split, tmp_path, signal_number):
    command = [sys.executable, "-m", "rcnn_cli", "build", tiny_split, "--out", tmp_path / "parts"]
    with psutil.Popen(
        command,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    ) as process:
        assert b"Building" in process.stderr.readline()
        while not (children := process.children()):
            assert process.poll() is None
            time.sleep(0.02)
        time.sleep(0.1)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.stderr.read()
        assert process.wait() == 128 + signal_number
    assert not psutil.wait_procs(children, timeout=5)[1]
    assert not [*tmp_path.glob("rcnn-*"), *tmp_path.glob("*part*")]


def test_the_builder_counts_its_plugins_and_keeps_its_timings(emulator, tiny_onnx, tmp_path, monkeypatch):
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path))
    graph, timings_key = load_graph(Model.find(tiny_onnx)), ["tensorrt", "10.3.0", 86]
    transforms.fix_input_shape(graph, SIZE, 1)
    plugins.register_plugins(load_library(), loads_kernels=True)

    def build_graph(workspace_limit=None):
        return build_plan(load_library(), graph.SerializeToString(), 3, 86, workspace_limit)

    with pytest.raises(BackendError, match="made 0 plugin layers for 3 operators"):
        build_graph()
    del graph.functions[:]
    store_entry(timings_key, ".timings", b"another GPU's")
    # The fake adds one mark for each build.
    assert build_graph() and build_graph() and read_entry(timings_key, ".timings") == b"++"
    find_entry(timings_key, ".timings").write_bytes(b"+++++")  # Damage that TensorRT would not notice.
    assert build_graph() and read_entry(timings_key, ".timings") == b"+"
    with pytest.raises(BackendError, match="could not build the engine"):
        build_graph(workspace_limit=16)
    monkeypatch.setenv("FAKE_TENSORRT_FAULT", "parse")
    with pytest.raises(BackendError, match="cannot read the graph: In node 3: unsupported"):
        build_graph()


def test_the_workspace_limit_is_lower_on_a_jetson_and_fits_the_plugins(emulator, monkeypatch):
    target = targets.get_local_target("auto")
    assert target.compute_workspace_limit(1) == 4 << 30
    monkeypatch.setattr(targets, "get_jetson_release", lambda: (36, 4, 3))
    assert [target.compute_workspace_limit(size) for size in (1, 3 << 30)] == [2 << 30, 3 << 30]
    assert target._replace(gpu=None).compute_workspace_limit(1) is None


@pytest.fixture
def labelled_directory(tiny_onnx, tmp_path):
    """Images whose labels are the source's own best detections."""
    directory, images = tmp_path / "data", make_frames(4)
    directory.mkdir()
    coco = {"images": [], "annotations": [], "categories": []}
    with Detector(tiny_onnx, device="cpu", score=0.3) as source:
        coco["categories"] = [{"id": n, "name": name} for n, name in enumerate(source.class_names, 1)]
        for index, (image, detections) in enumerate(zip(images, source(images), strict=True)):
            cv2.imwrite(str(directory / f"{index}.png"), image)
            coco["images"].append({"id": index, "file_name": f"{index}.png", **SIZE._asdict()})
            for (x1, y1, x2, y2), label in zip(
                detections.xyxy.tolist(), detections.class_id.tolist(), strict=True
            ):
                box = {"image_id": index, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
                coco["annotations"].append(box | {"id": len(coco["annotations"]) + 1})
    (directory / "labels.json").write_text(json.dumps(coco))
    return directory


def test_the_command_prints_the_loss_of_ap(rcnn, emulator, tiny_onnx, labelled_directory, tmp_path):
    out = tmp_path / "x.engine"
    process = rcnn(
        "build", tiny_onnx, "--out", out, "--data", labelled_directory, "--size", SIZE, "--precision", "fp32"
    )
    assert process.returncode == 0 and out.exists(), process.stderr
    assert "Checked in a new process: layers are within" in process.stderr
    engine_ap, source = re.search(
        r"AP on 4 images is ([\d.]+) against the source's ([\d.]+)", process.stderr
    ).groups()
    assert float(engine_ap) == pytest.approx(float(source), abs=0.05) and float(source) > 90


def test_build_engine_returns_the_ap_as_a_fraction(
    emulator, tiny_onnx, labelled_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(build_job, "run_task", run_build_only)
    out = tmp_path / "x.engine"
    result = build_engine(
        str(tiny_onnx), str(out), data=str(labelled_directory), size=tuple(SIZE), precision="fp32"
    )
    assert (result.path, result.frame_size, result.batch) == (out, SIZE, 1) and out.is_file()
    assert 0.9 < result.source_ap <= 1 and result.ap == pytest.approx(result.source_ap, abs=5e-4)


def test_an_engine_that_loses_ap_is_rejected(
    emulator, engines, tiny_onnx, labelled_directory, tmp_path, monkeypatch
):
    correct_engine, submit = engines("fp32"), Runner.submit
    Detector(correct_engine).close()  # It passes its self-check, and is wrong on other images.
    monkeypatch.setattr(
        BuildJob, "write_engine", lambda _job, out, split: out.write_bytes(correct_engine.read_bytes())
    )

    def submit_shifted(runner, *arguments, **options):
        outputs = submit(runner, *arguments, **options)()
        return lambda: outputs | {"boxes": outputs["boxes"] + 1}

    monkeypatch.setattr(Runner, "submit", submit_shifted)
    with pytest.raises(RcnnError, match=r"\(-\d+\.\d\d\), but the limit is -0.3"):
        build_engine_file(
            Model.find(tiny_onnx),
            tmp_path / "x.engine",
            size=SIZE,
            dataset=open_data(labelled_directory).split(),
        )
    assert list(tmp_path.iterdir()) == [labelled_directory]


def test_data_in_which_the_source_finds_nothing_proves_nothing(
    emulator, tiny_onnx, labelled_directory, tmp_path
):
    model = Model.find(tiny_onnx, config={"box_score_thresh": 1})
    with pytest.raises(RcnnError, match="proves nothing"):
        build_engine_file(model, tmp_path / "x.engine", dataset=open_data(labelled_directory).split())
