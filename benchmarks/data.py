"""How the cost of large inputs compares with that of a tenth of them, as a Markdown table.

python -m benchmarks.data [--scale 0.1] [--file coco|cvat|table] [--folder yolo|darknet|voc|labelme]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.timing import time_call
from tests.train.data import writers

# Each script prints its CPU time without imports, its peak memory and its item count.
# The peak that `resource` gives would include this process's, which a child inherits.
TIMED_SCRIPT = """
import re, sys, time
{}
start = time.process_time()
count = {}
seconds = time.process_time() - start
print([seconds, int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) // 1024, count])
"""
READ_SCRIPT = TIMED_SCRIPT.format(
    "from rcnn_train.data import open_data, report",
    "report.summarize_dataset(open_data(sys.argv[1]))['boxes']",
)
LIST_SCRIPT = TIMED_SCRIPT.format(
    "from rcnn_runtime.streams import resolve_sources; from rcnn_runtime.streams.sinks import result_sinks",
    "result_sinks.ResultSinks(sources := resolve_sources(sys.argv[1]), save=sys.argv[1] + '-out') "
    "and len(sources[0].files)",
)


def write_dataset(label_format, root, image_count, boxes_per_image):
    """Write a data set of identical small images."""
    content = writers.write_image(root / ".one.jpg", quality=1).read_bytes()
    corners = [(index % 50, index // 50) for index in range(boxes_per_image)]
    rows = [("cat", x + 0.25, y + 1.5, x + 9.75, y + 9) for x, y in corners]
    scene = dict.fromkeys((f"p{index}" for index in range(image_count)), rows)

    def write_copies(directory, scene):
        directory.mkdir(parents=True, exist_ok=True)
        for stem in scene:
            (directory / f"{stem}.jpg").write_bytes(content)

    with mock.patch.object(writers, "write_images", write_copies):
        if label_format == "coco":  # Python writes indented JSON five times as slowly.
            write_copies(root / "images", scene)
            return writers.write_text(root / "labels.json", json.dumps(writers.make_coco_document(scene)))
        return getattr(writers, f"write_{label_format}")(root, scene)


def measure_script(script, root, expected_count):
    """Return the wall-clock seconds of the process, the CPU seconds without imports, and the peak MiB."""
    seconds, output = time_call(subprocess.check_output, [sys.executable, "-c", script, root])
    cpu_seconds, peak_mib, count = json.loads(output)
    assert count == expected_count
    return seconds, cpu_seconds, peak_mib


def compare_sizes(label_format, image_count, boxes_per_image, jobs):
    """Print a row for each of `jobs`, which compares 10 × `image_count` images with `image_count`."""
    box_count = image_count * boxes_per_image
    with tempfile.TemporaryDirectory() as directory:
        small_root, large_root = Path(directory, "small"), Path(directory, "large")
        write_dataset(label_format, small_root, image_count, boxes_per_image)
        write_dataset(label_format, large_root, 10 * image_count, boxes_per_image)
        for title, script in jobs.items():
            # The short run is noisier, so it is the median of three.
            _, small_results, _ = sorted(measure_script(script, small_root, box_count) for _ in range(3))
            large_results = measure_script(script, large_root, 10 * box_count)
            cells = [title.format(format=label_format, count=10 * box_count)]
            for large, small, digits in zip(large_results, small_results, (1, 1, 0), strict=True):
                cells.append(f"{large:,.{digits}f} ({large / small:.1f}× a tenth)")
            print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--file", default="coco")
    parser.add_argument("--folder", default="yolo")
    options = parser.parse_args()
    print("| Input | Whole process, s | Without start-up, CPU s | Peak memory, MiB |\n|---|---|---|---|")
    file_jobs = {"One label file ({format}) of {count:,} boxes": READ_SCRIPT}
    directory_jobs = {
        "A directory ({format}) of {count:,} labelled images": READ_SCRIPT,
        "Listing {count:,} images for `rcnn detect --save`": LIST_SCRIPT,
    }
    compare_sizes(options.file, round(1_000 * options.scale), 100, file_jobs)
    compare_sizes(options.folder, round(10_000 * options.scale), 1, directory_jobs)


if __name__ == "__main__":
    main()
