"""The runner and the real plugins, with a fake for TensorRT's layers."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

from rcnn_export.engine.build_job import build_engine_file
from rcnn_runtime import Detector
from rcnn_runtime.backends.tensorrt.engine_file import EngineFile
from rcnn_runtime.backends.tensorrt.library import DISPLAY_NAMES, load_library
from rcnn_runtime.backends.tensorrt.runner import Runner, download_tensor
from rcnn_runtime.boxes import compute_iou
from rcnn_runtime.cuda import driver
from rcnn_runtime.errors import BackendError
from rcnn_runtime.models import operators
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import Model
from rcnn_runtime.verification.parity import compare_detections
from tests.runtime.backends.tensorrt.fixtures import AT_THE_LIMITS, SIZE, build_unchecked, make_frames
from tests.support.emulator.device import CudaArrayView, Device


def are_equal(first, second):
    return all(
        np.array_equal(a.xyxy, b.xyxy) and np.array_equal(a.confidence, b.confidence)
        for a, b in zip(first, second, strict=True)
    )


@pytest.mark.parametrize("name", ["fp32", "split"])
def test_an_engine_gives_its_sources_detections_and_proposals(fake_tensorrt, engines, tiny_onnx, name):
    images = make_frames(3)
    with (
        Detector(engines(name), score=None) as engine,
        Detector(tiny_onnx, device="cpu", score=None) as source,
    ):
        assert (engine.backend.name, engine.max_batch) == ("tensorrt", 2)
        result = compare_detections(engine(images), source(images), min_score=0.1)
        assert result and result.detection_count > 20, result
        for image, (_, proposals) in zip(images, engine.detect_and_propose(images), strict=True):
            np.testing.assert_allclose(proposals, source.proposals(image), atol=0.01)


def test_fp16_at_the_stated_limits_keeps_no_duplicates_of_boxes_whose_area_overflows_fp16(
    fake_tensorrt, tiny_onnx, tmp_path
):
    config = AT_THE_LIMITS | {"min_size": 288, "max_size": 400, "anchor_sizes": [8, 16, 400]}
    path = build_unchecked(
        Model.find(tiny_onnx, config=config), tmp_path / "large.engine", size=Size(400, 288)
    )
    runner = Runner(load_library(), driver.get_gpu(0), [EngineFile.read(path).plan])
    boxes, scores, labels, count = (
        values[0] for values in runner.submit(make_frames(1, Size(400, 288)))().values()
    )
    with runner.synchronize_on_exit():
        proposals = download_tensor(runner.tensors["proposal_count"], runner.stream)[0]
    runner.close()
    assert (proposals, count) == (operators.MAX_PROPOSALS, operators.MAX_DETECTIONS) and scores.min() > 0.05
    # The sum of two such areas, which IoU needs, is past float16.
    is_huge = (boxes[:, 2:] - boxes[:, :2]).prod(1) > np.finfo(np.float16).max / 2
    same_class_pairs = np.triu(labels[is_huge, None] == labels[is_huge], 1)
    assert (
        same_class_pairs.any()
        and compute_iou(boxes[is_huge], boxes[is_huge])[same_class_pairs].max() <= 0.5 + 1e-5
    )


def test_a_frame_is_one_upload_and_one_graph_launch(emulator, engines):
    with Detector(engines("split")) as detector:
        detector(make_frames(1)[0])
        del emulator.calls[:], emulator.launches[:]
        detector(make_frames(1)[0])
        ordering = ("cuCtx", "cuEventRecord", "cuStreamWaitEvent")
        calls = [name for name in emulator.calls if not name.startswith(ordering)]
        copies = ["cuMemcpyHtoDAsync", "cuMemcpyDtoDAsync"]
        assert calls == [*copies, "cuGraphLaunch", "cuMemcpyDtoHAsync", "cuEventSynchronize"]
        assert {"select_chunk_top_k", "roi_align_fp32", "select_detections"} <= set(emulator.launches)


def test_a_frame_is_uploaded_intact_in_any_number_of_chunks(fake_tensorrt, engines, monkeypatch):
    with Detector(engines("fp32"), score=None) as detector:
        first, second = make_frames(2)
        expected = detector([first, second])
        monkeypatch.setattr("rcnn_runtime.cuda.pipeline.UPLOAD_BYTES", 7001)
        assert are_equal(detector([second, first]), expected[::-1])


def test_threads_and_short_batches_get_their_own_results(fake_tensorrt, engines):
    images = make_frames(4)
    with Detector(engines("fp32"), score=None) as detector, ThreadPoolExecutor(4) as pool:
        expected = detector(images)
        assert not are_equal(expected[:1], expected[1:2])
        assert are_equal(pool.map(detector, images), expected)


def test_batches_in_flight_keep_their_own_results(fake_tensorrt, engines):
    images = make_frames(5)
    with Detector(engines("fp32"), score=None) as detector:
        expected = [detector(image) for image in images]
        waits = [detector.submit([image]) for image in images]
        assert are_equal([wait()[0] for wait in reversed(waits)], expected[::-1])


@pytest.mark.parametrize("earlier", ["_upload_stream", "stream", "_download_stream"])
def test_a_missing_wait_between_streams_is_detected(emulator, engines, monkeypatch, earlier):
    images = make_frames(3)
    with Detector(engines("fp32"), score=None) as detector:
        runner = detector.backend.runner
        expected, pipeline = [runner.submit([image])() for image in images], runner.pipeline
        order_streams, skipped = pipeline._order_streams, getattr(pipeline, earlier)
        monkeypatch.setattr(
            pipeline, "_order_streams", lambda *pair: pair[0] == skipped or order_streams(*pair)
        )
        waits = [runner.submit([image]) for image in images]
        if earlier == "_download_stream":
            with runner.gpu.current():
                driver.call("cuStreamSynchronize", runner.stream)
        assert not all(
            np.array_equal(wait()["scores"], outputs["scores"])
            for wait, outputs in zip(waits, expected, strict=True)
        )


def test_padding_rows_are_not_detections(emulator, engines):
    image = make_frames(1)[0]
    with Detector(engines("fp32"), score=0) as detector:
        padded, detections = detector.backend.infer([image]), detector(image)
    assert 0 < len(detections) == padded["count"][0] < padded["scores"].shape[1]
    assert detections.confidence.min() > 0.05


def test_frames_on_the_gpu_join_frames_from_the_host(fake_tensorrt, engines):
    first, second = make_frames(2)
    with Detector(engines("fp32"), score=None) as detector, driver.get_gpu(0).current():
        device, rgb = Device(fake_tensorrt), np.ascontiguousarray(second[..., ::-1])
        packed = CudaArrayView(device.upload(first), first)
        strided = CudaArrayView(device.upload(rgb), rgb, lambda array: array[..., ::-1])
        assert are_equal(detector([packed, second, first, strided]), detector([first, second] * 2))
        device.close()


def test_the_backend_rejects_frames_that_would_overrun_its_buffers(emulator, engines):
    with Detector(engines("fp16")) as detector:
        for frames in (make_frames(2), make_frames(1, SIZE._replace(width=200))):
            with pytest.raises(BackendError, match="takes up to 1 frames of shape"):
                detector.backend.infer(frames)


def test_an_engine_that_cannot_be_captured_still_runs_and_says_so(
    emulator, engines, monkeypatch, read_stderr
):
    with Detector(engines("fp16"), score=None) as detector:
        expected = detector(make_frames(1))
    monkeypatch.setenv("FAKE_TENSORRT_FAULT", "capture")
    with Detector(engines("fp16"), score=None) as detector:
        assert are_equal(detector(make_frames(1)), expected)
    assert "runs without a CUDA graph" in read_stderr()


def test_closing_dropping_and_a_failed_load_free_everything(emulator, engines, monkeypatch):
    Detector(engines("split")).close()  # The kernels and their anchors stay for the next model.
    expected_counts = len(emulator.allocations), len(emulator.objects)
    Detector(engines("split")).close()
    Detector(engines("split"))
    monkeypatch.setenv("FAKE_TENSORRT_FAULT", "load")
    with pytest.raises(
        BackendError, match=r"TensorRT 10\.3\.0 could not load the engine: Cannot deserialize the"
    ):
        Detector(engines("split"))
    assert (len(emulator.allocations), len(emulator.objects)) == expected_counts


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "min_match_rate"), [("fp32", 0.98), ("fp16", 0.8)])
def test_tensorrt_itself_gives_the_sources_detections(
    tiny_onnx, tiny_split, tmp_path, precision, min_match_rate
):
    if not any(map(find_spec, DISPLAY_NAMES)):
        pytest.skip("needs TensorRT")
    for index, model in enumerate((tiny_onnx, tiny_split)):
        build_engine_file(
            Model.find(model), tmp_path / f"{index}.engine", size=SIZE, batch=2, precision=precision
        )
        with Detector(tmp_path / f"{index}.engine") as engine, Detector(model, device="cpu") as source:
            result = compare_detections(engine(make_frames(9)), source(make_frames(9)))
        assert result.detection_count and result.match_rate >= min_match_rate, result


def test_a_thread_that_waits_does_not_keep_another_from_submitting(emulator, engines, monkeypatch):
    first, second = make_frames(2)
    with Detector(engines("fp32")) as detector, ThreadPoolExecutor(1) as pool:
        submit = detector.backend.submit

        def submit_and_overtake(*arguments):
            wait = submit(*arguments)
            monkeypatch.undo()
            return lambda: pool.submit(detector, second).result(timeout=60) is not None and wait()

        expected = detector([first])
        monkeypatch.setattr(detector.backend, "submit", submit_and_overtake)
        assert are_equal(detector([first]), expected)
