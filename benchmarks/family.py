"""Small versions of the R-CNN papers' architectures, schedules and ablations, on the blood-cell set.

    python benchmarks/family.py --work runs/family
    python benchmarks/family.py --work runs/family --rows exact --again      # repeat one row
    python benchmarks/family.py --work /tmp/check --pictures 4 --epochs 1    # only checks that it all runs

Runs train in parallel, each on one thread. Finished ones are kept in --work, and one that was stopped starts
over, so that its time is that of one uninterrupted run. Detection is timed last, with nothing else running.
"""

import argparse
import io
import json
import logging
import multiprocessing
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from itertools import chain
from pathlib import Path

import cv2
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.timing import time_call, time_calls
from rcnn_runtime import Detector
from rcnn_runtime.log import log
from rcnn_runtime.models.source import Model
from rcnn_runtime.system.atomic_write import write_atomically
from rcnn_train.checkpoint import load_faster_rcnn
from rcnn_train.data import open_data
from rcnn_train.evaluation import Recall, evaluate_detector
from rcnn_train.evaluation.recall import IOU_50, IOU_70
from rcnn_train.model.folding import fold_norms
from rcnn_train.ops.propose import generate_proposals
from rcnn_train.ops.selective_search import CACHE_FILE, selective_search
from rcnn_train.training import session
from rcnn_train.training.options import TrainOptions
from rcnn_train.training.strategies.papers import make_paper_config

BACKBONE = "mobilenetv3_large_100.ra_in1k"
PROPOSALS, TIMED_IMAGE_COUNT, MIN_AP50 = 300, 12, 0.5
SMALL_MODEL = {"min_size": 288, "trunk_strides": [16], "roi_size": 5, "head_fcs": [256, 256]}
SEARCH = {"search_size": 256, "search_scale": 50, "search_proposals": PROPOSALS}
RECIPE = {"frozen_stride": 4}


def make_row(title, arch, epochs, settings, recipe=None, **options):
    config = SMALL_MODEL | settings | {"recipe": RECIPE | (recipe or {})}
    return title, {"arch": arch, "trunk": BACKBONE, "epochs": epochs, "config": config, **options}


def make_rcnn_row(title, warp="stretch", context=4):
    """Each variant differs from the paper's warp in one setting."""
    settings = {"warp": warp, "warp_size": 48, "warp_context": context, "roi_size": 3}
    return make_row(title, "rcnn", 8, SEARCH | settings)


def make_faster_row(title, settings=None, rpn_lambda=10, **options):
    settings = {"anchor_sizes": [[24, 60, 120]]} | (settings or {})
    recipe = {"rpn_lambda": rpn_lambda, "candidates": 1000, "proposals": PROPOSALS}
    return make_row(title, "faster-rcnn-2015", 3, settings, recipe, **options)


# The longest first, so that the workers end together.
ROWS = {
    "alternating": make_faster_row("Faster R-CNN, alternating", schedule="alternating"),
    "rcnn": make_rcnn_row("R-CNN"),
    "no-context": make_rcnn_row("Stretched, no context", context=0),
    "square": make_rcnn_row("Tightest square with its surroundings, and context", "square"),
    "square-alone": make_rcnn_row("Tightest square without them, and context", "square-alone"),
    "exact": make_faster_row("Faster R-CNN, exact (RoIAlign)", schedule="exact"),
    "joint": make_faster_row("Faster R-CNN, joint"),
    "joint-again": make_faster_row("Faster R-CNN, joint, another seed", seed=1),
    "one-anchor": make_faster_row("1 anchor", {"anchor_sizes": [[60]], "aspect_ratios": [1]}),
    **{f"lambda-{value:g}": make_faster_row(f"λ = {value:g}", rpn_lambda=value) for value in (0.1, 1, 100)},
    "spp-net": make_row("SPP-net", "spp-net", 3, SEARCH | {"roi_size": 4, "spp_levels": [2, 1]}),
    "fast-rcnn": make_row("Fast R-CNN", "fast-rcnn", 5, SEARCH),
}
SEARCH_BASED = ("rcnn", "spp-net", "fast-rcnn")
ARCHITECTURES = (*SEARCH_BASED, "alternating", "joint", "exact")


def use_one_thread():
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    log.setLevel(logging.ERROR)


def load_splits(options, *names):
    data = open_data(options.data)
    return [data.split(name).select_images(slice(options.pictures)) for name in names]


def read_images(dataset):
    return map(dataset.read_image, range(len(dataset)))


def open_detector(options, name, **settings):
    path = options.work / name / "best.safetensors"
    return Detector(path, backend="torch", device="cpu", score=None, **settings)


def compute_recall(dataset, propose_boxes):
    recall = Recall()
    for sample, image in zip(dataset, read_images(dataset), strict=True):
        recall.add_image(propose_boxes(image), sample.boxes)
    return {"recall50": recall.at(PROPOSALS)[IOU_50], "recall70": recall.at(PROPOSALS)[IOU_70]}


def load_result(options, name, settings):
    """Return the stored result `name` if it has these `settings`, or else None."""
    path = options.work / f"{name}.json"
    result = json.loads(path.read_text()) if path.exists() else {}
    return result if result.get("settings") == settings else None


def write_json(path, document):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(document, indent=2) + "\n")
    return document


def run_selective_search(options):
    """Fill the cache that the `SEARCH_BASED` architectures share. Each one's training time includes this."""
    settings = SEARCH | {"data": str(options.data), "pictures": options.pictures}
    if result := load_result(options, "search", settings):
        return result
    (options.work / "cache" / CACHE_FILE).unlink(missing_ok=True)
    train, val = load_splits(options, "train", "val")
    config, start = make_paper_config("rcnn", train, SEARCH), time.perf_counter()
    for image in chain(read_images(train), read_images(val)):
        selective_search(image, config)
    seconds = time.perf_counter() - start
    return write_json(options.work / "search.json", {"settings": settings, "seconds": seconds})


def get_row_settings(options, name):
    train_options = ROWS[name][1] | ({"epochs": options.epochs} if options.epochs else {})
    data = {"data": str(options.data), "split": options.split, "pictures": options.pictures}
    return {"request": train_options, **data}


def run_row(options, name):
    settings, out = get_row_settings(options, name), options.work / name
    (options.work / f"{name}.json").unlink(missing_ok=True)
    if (out / "run.json").exists():
        shutil.rmtree(out)
    train, val, scored_split = load_splits(options, "train", "val", options.split)
    train_options = TrainOptions(data=[options.data], **settings["request"])
    cpu_start, hardware = time.process_time(), {"device": "cpu", "precision": "fp32"}
    with redirect_stdout(io.StringIO()):
        seconds, _ = time_call(session.run_training, train_options, out, datasets=(train, val), **hardware)
    result = {"seconds": seconds, "cpu_seconds": time.process_time() - cpu_start}
    with open_detector(options, name) as detector:
        scores = evaluate_detector(detector, scored_split)
        result |= {"ap": scores.ap, "ap50": scores.ap50}
        result["classes"] = {label: metrics.ap50 for label, metrics in scores.classes.items()}
        if name in ("rcnn", "joint", "one-anchor"):
            result |= compute_recall(scored_split, detector.proposals)
    if name in SEARCH_BASED:
        with open_detector(options, name, config={"box_regression": False}) as detector:
            scores = evaluate_detector(detector, scored_split)
        result["without_regression"] = {"ap": scores.ap, "ap50": scores.ap50}
    print(f"{name}: AP50 {result['ap50']:.3f} after {result['seconds']:.0f} s", file=sys.stderr, flush=True)
    return write_json(options.work / f"{name}.json", {"settings": settings} | result)


def measure_median_ms(function, inputs):
    return time_calls(function, inputs, min_calls=len(inputs)).median_ms


@torch.inference_mode()
def time_detection(options, names):
    """Return the milliseconds per decoded image, with the selective search cache off."""
    os.environ["RCNN_SEARCH_CACHE_MIB"] = "0"
    images = list(read_images(load_splits(options, options.split)[0].select_images(slice(TIMED_IMAGE_COUNT))))
    times = {}
    for name in filter(names.__contains__, ARCHITECTURES):
        with open_detector(options, name) as detector:
            times[name] = measure_median_ms(detector, images)
            if name == "rcnn":
                times["search"] = measure_median_ms(partial(selective_search, config=detector.config), images)
    if "joint" in names:
        network = fold_norms(load_faster_rcnn(Model.find(options.work / "joint" / "best.safetensors"))[0])
        network.to(memory_format=torch.channels_last)

        def run_backbone(image):
            images, sizes = network.preprocess_frames(torch.from_numpy(image)[None])
            return sizes, network.trunk(images)

        def run_rpn(inputs):
            return generate_proposals(network.config.propose, inputs[0], network.rpn(inputs[1]))

        times["rpn_with_trunk"] = measure_median_ms(lambda image: run_rpn(run_backbone(image)), images)
        times["rpn"] = measure_median_ms(run_rpn, list(map(run_backbone, images)))
    return times


def print_table(headers, lines):
    print("\n| " + " | ".join(headers) + " |\n" + "|---" * len(headers) + "|")
    for cells in lines:
        print("| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else cell for cell in cells) + " |")


def print_tables(rows, search, times):
    def get_scores(name, *extra_keys):
        return [rows[name][key] for key in ("ap50", "ap", *extra_keys)]

    def format_time(name):
        return f"{rows[name]['seconds'] + (search['seconds'] if name in SEARCH_BASED else 0):.0f} s"

    def format_latency(name):
        return f"{times[name]:.0f} ms" if name in times else ""

    def make_rows(names, **titles):
        return [[titles.get(name, ROWS[name][0]), *get_scores(name)] for name in names]

    names = (*ARCHITECTURES, "joint-again")
    lines = [[ROWS[name][0], *get_scores(name), format_time(name), format_latency(name)] for name in names]
    print_table(["Architecture", "AP50", "AP", "Training", "Time per image"], lines)
    below_target = [name for name in ARCHITECTURES if rows[name]["ap50"] < MIN_AP50]
    print(f"\nUnder the target AP50 of {MIN_AP50}: {', '.join(below_target) or 'none'}.")
    print(f"Selective search takes {search['seconds']:.0f} s of the training of each model that uses it.")
    ablated = {name: rows[name]["without_regression"] for name in SEARCH_BASED}
    lines = [[ROWS[name][0], *get_scores(name), row["ap50"], row["ap"]] for name, row in ablated.items()]
    print_table(["Architecture", "AP50 with regression", "AP with", "AP50 without", "AP without"], lines)
    warps = ("rcnn", "no-context", "square", "square-alone")
    print_table(["Warp", "AP50", "AP"], make_rows(warps, rcnn="Stretched, with context"))
    recalls = ("recall50", "recall70")
    rpn_time = f"{format_latency('rpn')}; {format_latency('rpn_with_trunk')} with the backbone"
    lines = [["Selective search", *map(rows["rcnn"].get, recalls), format_latency("search")]]
    lines.append(["RPN", *map(rows["joint"].get, recalls), rpn_time])
    print_table([f"{PROPOSALS} proposals", "Recall at IoU 0.5", "At 0.7", "Time per image"], lines)
    lines = [["9", *get_scores("joint", *recalls)], ["1", *get_scores("one-anchor", *recalls)]]
    print_table(["Anchors", "AP50", "AP", "Recall at IoU 0.5", "At 0.7"], lines)
    lambdas = ("lambda-0.1", "lambda-1", "joint", "lambda-100")
    print_table(["λ", "AP50", "AP"], make_rows(lambdas, joint="λ = 10"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, help="the directory for the runs")
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared/data/bccd")
    parser.add_argument("--split", default="test", help="the split to score")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="train only these")
    parser.add_argument("--again", action="store_true", help="train --rows even if they have finished")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--pictures", type=int, help="the number of images to use of each split")
    parser.add_argument("--epochs", type=int, help="overrides each row's epoch count")
    parser.add_argument("--json", type=Path, help="by default family.json in --work")
    options = parser.parse_args()
    options.data = options.data.resolve()
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    os.environ["RCNN_CACHE"] = str(options.work / "cache")

    def load_finished():
        results = {name: load_result(options, name, get_row_settings(options, name)) for name in ROWS}
        return {name: result for name, result in results.items() if result}

    pending = [name for name in options.rows if options.again or name not in load_finished()]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.workers, context, use_one_thread) as pool:
        search_job, jobs = pool.submit(run_selective_search, options), []
        for name in pending:
            if ROWS[name][1]["arch"] in SEARCH_BASED:
                search_job.result()
            jobs.append(pool.submit(run_row, options, name))
        for job in jobs:
            job.result()
    use_one_thread()
    rows, search = load_finished(), search_job.result()
    times = time_detection(options, rows)
    document = {"version": 1, "cores": os.cpu_count(), "rows": rows, "search": search, "milliseconds": times}
    write_json(options.json or options.work / "family.json", document)
    if missing := [name for name in ROWS if name not in rows]:
        print(f"The tables still need {', '.join(missing)}.")
    else:
        print_tables(rows, search, times)


if __name__ == "__main__":
    main()
