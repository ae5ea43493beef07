from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from onnx import numpy_helper

from rcnn_runtime.cuda import pipeline
from rcnn_runtime.cuda.frames import DeviceFrame
from rcnn_runtime.errors import BackendError
from rcnn_runtime.graph import transforms
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.media.yuv import BT601, YuvFrame
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.outputs import PROPOSAL_OUTPUTS
from rcnn_runtime.models.overrides import ConfigOverrides
from rcnn_runtime.models.source import Model
from rcnn_runtime.verification.parity import compare_detections, to_detections
from rcnn_train.backend.cuda import runner
from rcnn_train.backend.cuda.runner import CudaRunner
from tests.support import oracle, variants
from tests.support.emulator.session import emulate_torch_gpu
from tests.train.backend.models import (
    assert_same,
    export_variant,
    open_runner,
    open_session,
    run_onnx_runtime,
)

SIZE = Size(160, 120)


@pytest.fixture
def tiny(tiny_onnx):
    return load_graph(Model.find(tiny_onnx))


@pytest.fixture
def eager_preparation(monkeypatch):
    """Every shape is batched and captured from its first run."""
    monkeypatch.setattr(runner, "CAPTURE_AFTER_RUNS", 1)
    monkeypatch.setattr(runner, "BATCH_AFTER_FRAMES", 0)


def make_frames(count, size=SIZE, first_seed=0):
    return [oracle.make_scene(*size, first_seed + index) for index in range(count)]


@pytest.mark.parametrize("batch", [1, 5, 8])
def test_a_replayed_graph_follows_its_frames(tiny, device, batch, monkeypatch, eager_preparation):
    monkeypatch.setattr(pipeline, "UPLOAD_BYTES", 20_000)
    # All three sizes are padded to 128x96.
    batches = [make_frames(batch, size, 10 * index) for index, size in enumerate((SIZE, (400, 320), SIZE))]
    with open_runner(tiny, device) as cuda:
        outputs = [cuda.infer(frames) for frames in batches]
        assert len(cuda.plans) == 1 + (batch == 5) and all(plan.graph for plan in cuda.plans.values())
    for actual, frames in zip(outputs, batches, strict=True):
        assert_same(actual, tiny, frames)


def test_batches_in_flight_keep_their_own_results(tiny, device, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_BATCHES_IN_FLIGHT", 4)
    batches = [make_frames(1, SIZE if index % 3 else (96, 120), index) for index in range(9)]
    with open_runner(tiny, device) as cuda:
        waits = [cuda.submit(frames) for frames in batches]
        assert_same(waits.pop()(), tiny, batches.pop())
        del waits[5], batches[5]  # Nobody waits for this one.
    for wait, frames in zip(reversed(waits), reversed(batches), strict=True):
        assert_same(wait(), tiny, frames)


def test_a_missing_wait_between_branches_would_be_noticed(tiny, monkeypatch, eager_preparation):
    first, second = make_frames(2)
    with emulate_torch_gpu() as device, open_runner(tiny, device) as cuda:
        assignments = cuda.network._parallel
        propose = next(index for index, step in enumerate(cuda.network.steps) if step.output == "proposals")
        assert assignments[propose].awaited
        assignments[propose] = assignments[propose]._replace(awaited=())
        cuda.infer([first])
        with pytest.raises(AssertionError):
            for frame in (second, first) * 4:
                assert_same(cuda.infer([frame]), tiny, [frame])


def test_preparation_waits_until_a_shape_repeats(tiny, device, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "rcnn_train.backend.cuda.tuning.hash_file", lambda _: str(tmp_path)
    )  # No other test's results.
    monkeypatch.setattr(runner, "BATCH_AFTER_FRAMES", 4)
    monkeypatch.setattr(runner, "TUNE_AFTER_FRAMES", 5)
    frames, states = make_frames(4), []
    with open_runner(tiny, device) as cuda:
        for count in (2, 1, 1, 1, 1, 4):
            assert_same(cuda.infer(frames[:count]), tiny, frames[:count])
            (batch, _), plan = next(reversed(cuda.plans.items()))
            states.append((batch, bool(plan.graph), bool(plan.methods)))
        methods = cuda.plans[1, Size(128, 96)].methods
    untuned, tuned = (1, True, False), (1, True, True)
    assert states == [(1, False, False), untuned, untuned, tuned, tuned, (4, False, False)]

    monkeypatch.delattr(runner, "tune_methods")
    with open_runner(tiny, device) as cuda:
        cuda.expect_frame_size(SIZE)
        assert_same(cuda.infer(frames[:1]), tiny, frames[:1])
        (plan,) = cuda.plans.values()
        assert plan.graph and plan.methods == methods


def test_plans_are_bounded_and_the_newest_stay(tiny, device, monkeypatch, eager_preparation):
    monkeypatch.setattr(runner, "MAX_PLANS", 2)
    with open_runner(tiny, device) as cuda:
        for width in (96, 128, 96, 160, 128, 160):
            frames = [oracle.make_scene(width, 96)]
            assert_same(cuda.infer(frames), tiny, frames)
        assert [padded.width for _, padded in cuda.plans] == [128, 160]


def test_frames_of_every_kind_in_one_batch(tiny, device, eager_preparation):
    frames = make_frames(4)
    rgb = torch.from_numpy(frames[1][..., ::-1].copy()).to(device)
    as_bgr = DeviceFrame(rgb.data_ptr() + 2, frames[1].shape, (480, 3, -1), 0, rgb)
    frames[2][...] = frames[2][..., :1]  # Full-range grey is the same in both colour spaces.
    planes = np.append(frames[2][..., 0], np.full(160 * 60, 128, np.uint8))
    yuv = YuvFrame(planes, frames[2].shape, False, BT601, True, None)
    with open_runner(tiny, device) as cuda:
        pinned = cuda.pipeline.pinned.allocate(frames[3].nbytes).reshape(frames[3].shape)
        pinned[...] = frames[3]
        assert_same(cuda.infer([frames[0], as_bgr, yuv, pinned]), tiny, frames)


def test_proposals_and_other_threads(tiny, device, eager_preparation):
    frames = make_frames(6)
    with open_runner(tiny, device) as cuda, ThreadPoolExecutor(3) as pool:
        with torch.inference_mode():
            proposals = cuda.infer(frames, PROPOSAL_OUTPUTS)
        batches = [frames[index : index + 1 + index % 2] for index in range(5)]
        for outputs, batch in zip(pool.map(cuda.infer, batches), batches, strict=True):
            assert_same(outputs, tiny, batch)
    transforms.add_outputs(tiny, ["proposals", "proposal_count"])
    expected = open_session(tiny).run(["proposals", "proposal_count"], {"frames": np.stack(frames)})
    np.testing.assert_allclose(proposals["proposals"], expected[0], atol=0.01)
    np.testing.assert_array_equal(proposals["proposal_count"], expected[1])


@pytest.mark.hopper
def test_half_precision_stays_close_and_gives_the_same_bits_as_a_graph(tiny, device, eager_preparation):
    frames = make_frames(1 if device.type == "cpu" else 4)
    with open_runner(tiny, device, "auto") as cuda:
        outputs = cuda.infer(frames)
        assert cuda.precision == "fp16"
        assert all(map(np.array_equal, outputs.values(), cuda.infer(frames).values()))
    result = compare_detections(
        to_detections(outputs), to_detections(run_onnx_runtime(tiny, frames)), min_score=0.1
    )
    assert result.detection_count > 20 and result.match_rate > 0.9


def make_overflowing_graph(layer, following):
    """A graph whose values between two layers overflow float16, though its weights fit. Black gives zeros."""
    graph = export_variant(variants.SKIPPED_LEVELS)
    transforms.apply_overrides(graph, ConfigOverrides({"image_mean": (0, 0, 0)}))
    tensors = {tensor.name: tensor for tensor in graph.graph.initializer}
    first, second = (tensors[f"network.{name}.weight"] for name in (layer, following))
    gain = 60000 / np.abs(numpy_helper.to_array(first)).max()
    for tensor, factor in ((first, gain), (second, 1 / gain)):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * factor, tensor.name))
    return graph


@pytest.mark.parametrize("layers", [("trunk.conv1", "trunk.layer1.0.conv1"), ("head.fcs.0.0", "head.logits")])
def test_a_model_that_overflows_runs_in_fp32_or_is_refused(device, layers, capsys):
    graph = make_overflowing_graph(*layers)
    with pytest.raises(BackendError, match="values are too large for fp16: use --precision fp32"):
        CudaRunner(graph, device=device, precision="fp16")
    with open_runner(graph, device, "auto") as cuda:
        assert cuda.precision == "fp32" and "too large for fp16" in capsys.readouterr().err


def test_an_overflow_in_one_frame_is_not_silent(device, monkeypatch, capsys, eager_preparation):
    graph, frame = (
        make_overflowing_graph("pyramid.lateral.0.0", "pyramid.output.0.0"),
        oracle.make_scene(64, 64),
    )
    black = np.zeros_like(frame)
    monkeypatch.setattr(
        runner, "make_synthetic_image", lambda size: np.zeros((size.height, size.width, 3), np.uint8)
    )
    with open_runner(graph, device, "fp16") as cuda:
        cuda.infer([black])
        with pytest.raises(BackendError, match="in a frame are too large for fp16"):
            cuda.infer([frame])
        cuda.infer([black])
    with open_runner(graph, device, "auto") as cuda:
        cuda.infer([black])
        assert cuda.precision == "fp16" and not capsys.readouterr().err
        for wait in [cuda.submit([frame]) for _ in range(2)]:
            assert_same(wait(), graph, [frame])
        assert cuda.precision == "fp32" and capsys.readouterr().err.count("too large for fp16") == 1


def test_a_full_gpu_is_one_line_and_can_be_retried(tiny, device, monkeypatch, eager_preparation):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total of")

    frames = make_frames(1)
    with open_runner(tiny, device) as cuda:
        with monkeypatch.context() as patch:
            patch.setattr(cuda.session, "capture", raise_out_of_memory)
            with pytest.raises(BackendError, match=r"memory is full.*2\.00 GiB$"):
                cuda.infer(frames)
        assert_same(cuda.infer(frames), tiny, frames)
