"""rcnn-edge beside torchvision and its own export on ONNX Runtime and OpenVINO, on the CPU, interleaved.

    python benchmarks/cpu.py --work DIRECTORY [--only people,resnet50] [--distill cells]
        [--json PATH] [--plot PATH]

The first run clones two data sets, labels a video, and trains and optimises the models, all into DIRECTORY.
`--distill` names the cases that are also optimised with distillation. Linux only.

torchvision's export takes one frame size, so photos of mixed sizes are letterboxed to `FRAME_SIZE` for the
timing. AP is measured on the original photos, for torchvision and for rcnn-edge.
"""

import argparse
import json
import sys
import warnings
from pathlib import Path

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import baselines
from benchmarks.command import run_rcnn
from benchmarks.timing import time_call

SEEDED = {
    "resnet50": "fasterrcnn_resnet50_fpn",
    "resnet50_v2": "fasterrcnn_resnet50_fpn_v2",
    "mobilenet": "fasterrcnn_mobilenet_v3_large_fpn",
}
CASES = ("people", "empty", "cells", "raccoons", "cards", "cells_resnet18", "cells_resnet50", *SEEDED)
"""`empty` is the people model on the scene without its people. `trained.TASKS` defines the next five."""
PLAIN, OPTIMISED, DISTILLED = "rcnn-edge", "rcnn-edge, optimised", "rcnn-edge, distilled"
OUR_MODELS = ("our export, ONNX Runtime", PLAIN, OPTIMISED, DISTILLED)
FRAME_SIZE = (640, 480)
CHUNK_SIZE, MAX_TIMED_FRAMES, SLOW_TIMED_FRAMES = 6, 90, 24


def build_once(path, *command):
    if not path.exists():
        run_rcnn(*command, "--out", path)
    return path


def prepare_case(name, directory):
    """Return torchvision's model, our ONNX export, a held-out test set and the data to optimize on."""
    import torch

    from benchmarks import trained
    from rcnn_train.data import open_data
    from tests.conftest import DATA, PEOPLE_ARCH
    from tests.support import oracle

    onnx_path, test_set, data = directory / f"{name}.onnx", None, None
    if name in SEEDED:
        torchvision_model = oracle.build_seeded_model(SEEDED[name], classes=91)
        torch.save(torchvision_model.state_dict(), directory / "seeded.pth")
        build_once(onnx_path, "export", directory / "seeded.pth", "--arch", SEEDED[name])
    elif name == "people":
        torchvision_model = oracle.load_people_model(DATA)
        weights = DATA / "people_torchvision.pth"
        build_once(onnx_path, "export", weights, "--arch", PEOPLE_ARCH, "--classes", "person")
        video = DATA / "video" / "vtest.avi"
        label = ["label", video, "--teacher", "facebook/detr-resnet-50", "--only", "person"]
        data = build_once(directory / "vtest_train", *label, "--stop", 500, "--count", 120)
        test_path = build_once(directory / "vtest_test", *label, "--start", 500, "--step", 10)
        test_set = open_data(test_path).split("all")
    else:
        checkpoint = trained.get_checkpoint(directory, name)
        torchvision_model, data = (
            trained.convert_to_torchvision(checkpoint, name),
            trained.get_data(directory, name),
        )
        build_once(onnx_path, "export", checkpoint)
        test_set = open_data(data).split("test")
    return torchvision_model, onnx_path, test_set, data


def export_torchvision(torchvision_model, frame, path):
    """Export with the TorchScript exporter, because the current one fails on torchvision's detectors."""
    import torch

    if not path.exists():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            names = {"input_names": ["picture"], "output_names": ["boxes", "labels", "scores"]}
            image = torch.from_numpy(baselines.preprocess_frame(frame))
            torch.onnx.export(torchvision_model, ([image],), path, dynamo=False, opset_version=17, **names)
    return path


def has_mixed_sizes(test_set):
    return test_set is not None and len({sample.size for sample in test_set}) > 1


def make_empty_frames(frames):
    """Return the median of the `frames` of a fixed camera, which has nobody in it, with sensor noise."""
    background, random = np.median(frames, axis=0), np.random.default_rng(0)
    return [random.normal(background, 2).clip(0, 255).astype(np.uint8) for _ in range(CHUNK_SIZE)]


def optimize_once(onnx_path, data, suffix, *options):
    """Return the path of the optimised model. Its JSON report gains the `search_seconds` of the command."""
    path = onnx_path.with_suffix(f".{suffix}.onnx")
    if not path.exists():
        report = path.with_suffix(".json")
        command = ["optimize", onnx_path, "--data", data, "--json", report, "--out", path, *options]
        seconds, _ = time_call(run_rcnn, *command)
        report.write_text(json.dumps(json.loads(report.read_text()) | {"search_seconds": seconds}, indent=1))
    return path


def list_models(case, directory, distill):
    """Return the loader of each model by its label, the frames to time, and the test set or None."""
    import torch

    from rcnn_runtime.backends.openvino.compiler import import_openvino
    from rcnn_runtime.media.letterbox import letterbox_image
    from rcnn_runtime.models.config import Size
    from tests.conftest import DATA

    name = "people" if case == "empty" else case
    torchvision_model, onnx_path, test_set, data = prepare_case(name, directory)
    if test_set:
        frames = [test_set.read_image(index) for index in range(len(test_set))]
    else:
        photos = sorted((DATA / "tiny_coco" / "train2017").glob("*.jpg"))[:5]
        frames = [cv2.resize(cv2.imread(str(photo)), (1333, 750)) for photo in photos]
    if case == "empty":
        frames, test_set = make_empty_frames(frames), None
    if has_mixed_sizes(test_set):
        mean = torchvision_model.transform.image_mean
        frames = [letterbox_image(frame, Size(*FRAME_SIZE), mean) for frame in frames]
    torch.save(torchvision_model, directory / "stock.pickle")
    exported = export_torchvision(torchvision_model, frames[0], directory / f"{name}.stock.onnx")
    entries = {
        "torchvision": (baselines.load_torchvision, directory / "stock.pickle"),
        "its export, ONNX Runtime": (baselines.load_baseline_onnxruntime, exported),
        "its export, OpenVINO fp32": (baselines.load_baseline_openvino, exported, "f32"),
    }
    if "BF16" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        entries["its export, OpenVINO bf16"] = (baselines.load_baseline_openvino, exported, "bf16")
    entries[OUR_MODELS[0]] = (baselines.load_export_onnxruntime, onnx_path)
    entries[PLAIN] = (baselines.load_detector, onnx_path)
    if data:
        entries[OPTIMISED] = (baselines.load_detector, optimize_once(onnx_path, data, "optimised"))
    if data and name in distill:
        entries[DISTILLED] = (
            baselines.load_detector,
            optimize_once(onnx_path, data, "distilled", "--distill"),
        )
    return entries, frames, test_set


def measure_ap(entry, test_set):
    """Return pycocotools' AP. It has its own process, so that other frame sizes add to no peak memory."""
    from benchmarks.train import compute_coco_ap

    process = baselines.ModelProcess(*entry)
    _, detections = process.run_frames([test_set.read_image(index) for index in range(len(test_set))])
    process.stop_process()
    zero_based = [(boxes, scores, [n - 1 for n in labels]) for boxes, scores, labels in detections]
    return compute_coco_ap(test_set, zero_based)["ap"]


def measure_case(name, directory, distill):
    entries, frames, test_set = list_models(name, directory, distill)
    processes = {}
    for label, entry in entries.items():
        processes[label] = baselines.ModelProcess(*entry)
        processes[label].run_frames(frames[:1])
    # The models alternate on the same few frames, so that drift in the machine's speed affects all.
    chunk_size, count = (1, len(frames)) if name in SEEDED else (CHUNK_SIZE, MAX_TIMED_FRAMES)
    count = SLOW_TIMED_FRAMES if name.startswith("cells_resnet") else count
    for start in range(0, count, chunk_size):
        for process in processes.values():
            process.time_frames([frames[(start + index) % len(frames)] for index in range(chunk_size)])
    rows = {label: process.stop_process() for label, process in processes.items()}
    best_baseline_ms = min(row["ms"] for label, row in rows.items() if label not in OUR_MODELS)
    for label, row in rows.items():
        row["against_best_peer"] = best_baseline_ms / row["ms"]
        if test_set and label in ("torchvision", PLAIN, OPTIMISED, DISTILLED):
            row["ap"] = measure_ap(entries[label], test_set)
        print(name, label, {key: round(value, 3) for key, value in row.items()}, file=sys.stderr, flush=True)
    return rows


def format_table(results):
    def format_cell(row):
        ap = f", AP {100 * row['ap']:.1f}" if "ap" in row else ""
        return f"{row['ms']:,.1f} ms ({row['against_best_peer']:.2f}×), {row['peak_mb']:,.0f} MB{ap}"

    labels = dict.fromkeys(label for rows in results.values() for label in rows)
    lines = [["", *results], ["---"] * (len(results) + 1)]
    for label in labels:
        cells = [format_cell(rows[label]) if label in rows else "" for rows in results.values()]
        lines.append([label, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot_results(results, path):
    from matplotlib.figure import Figure

    scored = {name: rows for name, rows in results.items() if "ap" in rows["torchvision"]}
    labels = list(dict.fromkeys(label for rows in scored.values() for label in rows))
    row_count = -(-len(scored) // 3)
    figure = Figure((10.8, 3.2 * row_count + 0.4), layout="constrained")
    for index, (name, rows) in enumerate(scored.items(), 1):
        axes, ap = figure.add_subplot(row_count, 3, index), 100 * rows["torchvision"]["ap"]
        for label, row in rows.items():
            # The unchanged exports give torchvision's detections.
            row_ap = 100 * row["ap"] if "ap" in row else ap
            marker = "o" if label in OUR_MODELS else "x"
            axes.plot(row["ms"], row_ap, marker, color=f"C{labels.index(label)}", label=label)
        axes.axhline(ap - 1, color="grey", linestyle=":", label="1 AP under torchvision")
        axes.set(title=name, xlabel="median ms per frame", ylabel="AP on held-out images")
        axes.set(xlim=0, ylim=(ap - 5, ap + 5))
    handles = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", default=",".join(CASES))
    parser.add_argument("--distill", default="")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    distill = options.distill.split(",")
    results = {name: measure_case(name, options.work, distill) for name in options.only.split(",")}
    print(format_table(results))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    if options.plot:
        plot_results(results, options.plot)


if __name__ == "__main__":
    main()
