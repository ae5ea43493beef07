"""Times frames, streams, photos, video and a training step on a GPU, beside stock torchvision.

    python benchmarks/gpu.py [--json PATH]

It runs from an installed checkout, and docs/benchmarks.md has its figures. The weights are seeded, with 91
classes, and the run fails unless they give a full load of proposals and some detections. `--sections` selects
among these, of which the last three use ResNet-50 FPN:

frames: `Detector` in fp16, from a uint8 frame in pageable host memory to boxes in host memory, for
    torchvision's four architectures at batch 1 and 8; the median and p99 after tuning. Batch 1 is also timed
    from the ONNX file and by stage. Each stage is a separate graph on one stream, so their sum can differ
    from the whole. The stream rate is that of one call with 256 frames, whose batches overlap.
photos: 300 JPEG files of mixed shapes in a new process, from its start to its last result. The ONNX file
    runs once with an empty cache and once with compiled kernels.
video: See gpu_video.py.
training: See gpu_training.py. `--no-training` omits it.

torchvision gets the same weights and frames. Each of its forms adds to the previous one: fp32, TF32,
autocast, half weights, channels-last, and `torch.compile` of the backbone and RPN head with freezing and CUDA
graphs. Compiling is slow, so only ResNet-50 FPN and the 320 model try it, at batch 1, unless `--compile all`
is given. A TensorRT engine has batch 1 and the default size, so a batch is eight launches, and the 320
model's frames are letterboxed on the CPU.

In the JSON, `ours_ms` and `best_peer_ms` (torchvision's fastest form) are the medians of ResNet-50 FPN at
batch 1, `device` names the GPU, `cases` has the frames, and each other section has its own key.
"""

import argparse
import copy
import itertools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn
from torch._inductor import config as inductor

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / directory) for directory in ("", "runtime", "export")]

# ruff: noqa: E402
from benchmarks.gpu_photos import measure_photos
from benchmarks.gpu_training import measure_training
from benchmarks.gpu_video import measure_video
from benchmarks.timing import summarize_peers, time_call, time_calls, try_measurement
from rcnn_runtime import Detector
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import BUILDERS, Model
from rcnn_train.backend.stage_times import time_graph_stages
from tests.support import oracle

HEADLINE, SMALLEST = BUILDERS[0], BUILDERS[3]
FRAME_SIZES = dict.fromkeys(BUILDERS, Size(1333, 800)) | {SMALLEST: Size(640, 480)}
BATCHES = (1, 8)
CLASSES = 91
SECTIONS = ("frames", "photos", "video", "training")
# Each form has all that the one before it has.
FORMS = ("fp32", "tf32", "autocast", "half weights", "channels-last", "compiled")
WARM_UPS, MIN_CALLS, REPLAYS = 5, 20, 10
STREAM_FRAMES = 256


def time_batches(function, batches, seconds):
    """Wall-clock milliseconds a call. `function` returns once its results are in host memory."""
    timing = time_calls(function, batches, warm_up_count=WARM_UPS, min_calls=MIN_CALLS, seconds=seconds)
    return timing._asdict()


@contextmanager
def use_baseline_settings(*, tf32):
    """cuDNN times its algorithms. `torch.compile` fails unless TF32 is switched by these older names."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = True, tf32, tf32
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = False, True, False


def to_images(frames, device):
    return [torch.as_tensor(frame).to(device).permute(2, 0, 1).flip(0) / 255 for frame in frames]


def time_torchvision(baseline, form, device, batches, seconds):
    enabled = {name: FORMS.index(name) <= FORMS.index(form) for name in FORMS}
    model = copy.deepcopy(baseline).to(device)
    if enabled["half weights"]:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.half()
    if enabled["channels-last"]:
        model.to(memory_format=torch.channels_last)
    if enabled["compiled"]:
        # The rest has shapes that depend on the data.
        torch.compiler.reset()
        for part in (model.backbone, model.rpn.head):
            part.compile(dynamic=False, options={"triton.cudagraphs": True})

    def detect(frames):
        if enabled["compiled"]:
            torch.compiler.cudagraph_mark_step_begin()
        images = to_images(frames, device)
        return [{key: value.cpu() for key, value in result.items()} for result in model(images)]

    autocast = torch.autocast(device.type, torch.half, enabled["autocast"])
    # This folds the norms, as this project does. As an option of `compile` it would come too late to.
    freezing = inductor.patch(freezing=True)
    with use_baseline_settings(tf32=enabled["tf32"]), torch.no_grad(), autocast, freezing:
        return time_batches(detect, batches, seconds)


def open_detector(path, arch, backend, device, size):
    """As `Detector.stream` does for a camera, it announces the frames' size, so that the layers are tuned."""
    options = {"arch": arch} if path.suffix == ".pth" else {}
    detector = Detector(path, backend=backend, device=str(device), precision="fp16", score=None, **options)
    detector.backend.expect_frame_size(size)
    return detector


def time_detector(detector, batches, seconds):
    result, frame = time_batches(detector, batches, seconds), batches[0][0]
    result |= {"proposals": len(detector.proposals(frame)), "detections": len(detector(frame))}
    if result["proposals"] < detector.config.rpn_post_nms_top_n_test or not result["detections"]:
        raise RuntimeError(f"the seeded model is not a full load: {result}")
    return result


def time_stream(detector, frames):
    """Frames a second when the batches of a long list overlap, as those of a stream do."""
    frames = list(itertools.islice(itertools.cycle(frames), STREAM_FRAMES))
    durations = [time_call(detector, frames)[0] for _ in range(4)]
    return STREAM_FRAMES / np.median(durations[1:])


def time_stages(runner, frame):
    """GPU milliseconds of each stage as a graph of its own, and of the graph that a frame runs."""
    times = time_graph_stages(runner, frame, REPLAYS)
    plan = next(reversed(runner.plans.values()))
    with runner.use_torch():
        return times | {"whole graph": runner.session.measure_milliseconds(plan.graph.replay, REPLAYS)}


def measure_frames(arch, baseline, weights, device, batch, options):
    size = FRAME_SIZES[arch]
    # Several batches alternate, so that a frame is not already in the processor's cache.
    batches = [
        [oracle.make_scene(*size, batch_index * batch + index) for index in range(batch)]
        for batch_index in range(4)
    ]
    case = {"arch": arch, "batch": batch, "frame": str(size)}
    with open_detector(weights, arch, "torch", device, size) as detector:
        case["ours"] = time_detector(detector, batches, options.seconds)
        if batch == 1:
            case["stages_ms"] = time_stages(detector.backend.runner, batches[0][0])
        else:
            case["stream_fps"] = time_stream(detector, itertools.chain(*batches))
    if batch == 1:
        with open_detector(weights.with_suffix(".onnx"), arch, "torch", device, size) as detector:
            case["ours from ONNX"] = time_detector(detector, batches, options.seconds)

    def time_tensorrt():
        with open_detector(weights, arch, "tensorrt", device, size) as detector:
            return time_detector(detector, batches, options.seconds)

    if find_spec("tensorrt") or find_spec("tensorrt_rtx"):
        case["tensorrt"] = try_measurement(time_tensorrt)
    has_target = batch == 1 and arch in (HEADLINE, SMALLEST)
    forms = FORMS if options.compile == "all" or (options.compile == "targets" and has_target) else FORMS[:-1]
    shared = device, batches, options.seconds
    return case | summarize_peers(
        {form: try_measurement(partial(time_torchvision, baseline, form, *shared)) for form in forms}
    )


def format_case(case):
    lines = [f"{case['arch']}, {case['frame']}, batch {case['batch']}"]
    rows = {name: case[name] for name in ("ours", "ours from ONNX", "tensorrt") if name in case}
    for name, row in (
        rows | {f"torchvision {form}": row for form, row in case["torchvision"].items()}
    ).items():
        ratio = row.get("median_ms", 0) / case["ours"]["median_ms"]
        figures = (
            row.get("error") or f"{row['median_ms']:8.2f} ms  p99 {row['p99_ms']:8.2f}  {ratio:5.1f}× ours"
        )
        lines.append(f"  {name:<26}{figures}")
    for name, milliseconds in case.get("stages_ms", {}).items():
        lines.append(f"    {name:<24}{milliseconds:9.3f} ms")
    if "stream_fps" in case:
        lines.append(f"  {'ours as a stream':<26}{case['stream_fps']:8.0f} frames a second")
    return "\n".join(lines)


def write_model_files(arch, directory):
    """A seeded checkpoint, and its export beside it and in the cache; returns the checkpoint's path."""
    torch.set_num_threads(4)
    weights = Path(directory, f"{arch}.pth")
    torch.save(oracle.build_seeded_model(arch, CLASSES).state_dict(), weights)
    weights.with_suffix(".onnx").write_bytes(load_graph(Model.find(weights, arch=arch)).SerializeToString())
    return weights


def measure_sections(arch, weights, device, options):
    """Yields each section's name and figures."""
    baseline, onnx_path = oracle.build_torchvision_model(arch, CLASSES), weights.with_suffix(".onnx")
    baseline.load_state_dict(torch.load(weights))
    for batch in options.batch if "frames" in options.sections else ():
        yield (
            "frames",
            try_measurement(partial(measure_frames, arch, baseline, weights, device, batch, options)),
        )
    sections = {
        "photos": partial(measure_photos, arch, weights, onnx_path, device),
        "video": partial(measure_video, onnx_path, device),
        "training": partial(measure_training, arch, baseline, weights, device, options.seconds),
    }
    for name, measure in sections.items():
        if arch == HEADLINE and name in options.sections:
            yield name, try_measurement(measure)


def run_benchmark(device, options):
    report = {"format": 2, "device": torch.cuda.get_device_name(device), "torch": torch.__version__}
    report |= {"ours_ms": None, "best_peer_ms": None, "cases": []}
    with TemporaryDirectory() as directory:
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            checkpoints = list(pool.map(write_model_files, options.arch, itertools.repeat(directory)))
        for arch, weights in zip(options.arch, checkpoints, strict=True):
            for section, figures in measure_sections(arch, weights, device, options):
                if section == "frames" and "error" not in figures:
                    print(format_case(figures), flush=True)
                    report["cases"].append(figures)
                    if (arch, figures["batch"]) == (HEADLINE, 1):
                        report |= {
                            "ours_ms": figures["ours"]["median_ms"],
                            "best_peer_ms": figures["best_peer_ms"],
                        }
                else:
                    print(f"{section}: {json.dumps(figures)}", flush=True)
                    report[section] = figures
                if options.json:  # After each section, so that a run that is cut short leaves its figures.
                    options.json.write_text(json.dumps(report, indent=2))


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--arch", nargs="+", choices=BUILDERS, default=BUILDERS)
    parser.add_argument("--batch", nargs="+", type=int, choices=range(1, 9), default=BATCHES)
    parser.add_argument("--seconds", type=float, default=1.5, help="spent on each timing")
    parser.add_argument(
        "--compile",
        choices=["targets", "all", "none"],
        default="targets",
        help="where torchvision also tries torch.compile; targets: ResNet-50 FPN and the 320, at batch 1",
    )
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--no-training", action="store_const", const=SECTIONS[:-1], dest="sections")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    parsed_options = parse_arguments()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and PyTorch sees none.")
    run_benchmark(torch.device("cuda", 0), parsed_options)
