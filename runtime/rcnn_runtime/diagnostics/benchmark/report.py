"""Formats the benchmark report as text tables, with one column per backend."""

from collections import defaultdict
from typing import Any

from rcnn_runtime.diagnostics.system_info import format_cpu_info
from rcnn_runtime.system.formatting import format_count
from rcnn_runtime.system.redaction import escape_unprintable
from rcnn_runtime.system.tables import format_table
from rcnn_runtime.timing import STAGE_ORDER

_METRIC_ROWS = (
    ("Latency, median ms", "latency", "median_ms"),
    ("Latency, p99 ms", "latency", "p99_ms"),
    ("Runs", "latency", "runs"),
    ("Throughput, frames/s", "throughput", "fps"),
    ("Batch size", "throughput", "batch"),
    ("Start-up, cold s", "start_s", "cold"),
    ("Start-up, cached s", "start_s", "cached"),
    ("Peak memory, MiB", "memory_mib", "peak"),
    ("Peak memory, cold MiB", "memory_mib", "cold_peak"),
    ("GPU memory, MiB", "memory_mib", "gpu"),
    ("Proposals per frame", "scene", "proposals"),
    ("Detections per frame", "scene", "detections"),
)
"""Each row's title, and the two keys of its value in a backend's entry."""


def format_report(report: dict[str, Any]) -> str:
    """Format the result of `run_benchmark`, to which the caller has added the name of the `model`."""
    entries = [entry for entry in report["backends"] if entry["latency"]]
    rows = [["", *(entry["backend"] for entry in entries)]]
    rows.append(["", *(f"{entry['device']} {entry['precision']}" for entry in entries)])
    for title, group, key in _METRIC_ROWS:
        values = [(entry[group] or {}).get(key) for entry in entries]
        if key == "p99_ms" or any(value is not None for value in values):
            rows.append([title, *map(_format_number, values)])

    profiles = [(entry["stages"] or {}).get("ms", {}) for entry in entries]
    stages = list(dict.fromkeys(stage for times in profiles for stage in times))
    if set(stages) <= set(STAGE_ORDER):
        stages.sort(key=STAGE_ORDER.index)
    rows += [[""] * len(rows[0]), ["Stages, median ms"] + [""] * len(entries)]
    for stage in stages:
        rows.append([f"  {stage}", *(_format_number(times.get(stage)) for times in profiles)])
    rows.append(["  sum", *(_format_number(sum(times.values()) if times else None) for times in profiles)])

    blocks = [_format_header(report), format_table(rows, align_right=True), *_format_notes(report)]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _format_header(report: dict[str, Any]) -> list[str]:
    source, info = report["source"], report["machine"]
    sizes = "{}x{}".format(*source["sizes"][0]) if len(source["sizes"]) == 1 else "mixed sizes"
    frames, decode_ms = format_count(source["frames"], "frame"), source["decode_ms"]
    decode_time = "" if decode_ms is None else f", {_format_number(decode_ms)} ms per frame on one core"
    rows = [["Model", report["model"]], ["Source", f"{source['name']}, {frames} of {sizes}"]]
    rows.append(["Decode", f"{source['decoder']}{decode_time}; not part of the figures below"])
    rows += [["CPU", format_cpu_info(info["system"])]] if "system" in info else []
    rows += [["GPU", f"cuda:{index}: {gpu['name']}"] for index, gpu in enumerate(info.get("gpus", ()))]
    return format_table(rows)


def _format_notes(report: dict[str, Any]) -> list[list[str]]:
    """Return three blocks of lines: profiling methods, unusable backends, and failures and warnings."""
    methods, unusable_by_reason, problems = [], defaultdict(list), []
    for entry in report["backends"]:
        name = "{backend} on {device}".format(**entry)
        if entry["stages"]:
            methods.append(f"Stages of {name}: {entry['stages']['method']}.")
        if entry["status"] == "unusable":
            unusable_by_reason[entry["reason"]].append(name)
        elif entry["status"] == "failed":
            problems.append(f"FAILED, {name}: {entry['reason']}")
        problems += [f"Warning, {name}: {warning}" for warning in entry["warnings"]]
    unusable = [f"Not usable, {', '.join(names)}: {reason}" for reason, names in unusable_by_reason.items()]
    problems += [f"Warning: {warning}" for warning in report["warnings"]]
    return [list(map(escape_unprintable, block)) for block in (methods, unusable, problems)]


def _format_number(value: float | None) -> str:
    """Keep three significant digits and at most two decimals, since timings are no more repeatable."""
    if value is None:
        return "-"
    decimals = 0 if isinstance(value, int) or value >= 100 else 1 if value >= 10 else 2
    return f"{value:.{decimals}f}"
