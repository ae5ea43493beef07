"""Builds the report of `rcnn doctor`, and formats it as text."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rcnn_runtime.backends.registry import Candidate, list_candidates
from rcnn_runtime.cuda import device_info
from rcnn_runtime.diagnostics import system_info
from rcnn_runtime.diagnostics.doctor import cameras, libraries
from rcnn_runtime.diagnostics.doctor.checks import check_backend
from rcnn_runtime.diagnostics.doctor.privacy import anonymize_json
from rcnn_runtime.system.json_report import write_report
from rcnn_runtime.system.output_kinds import DOCTOR_REPORT
from rcnn_runtime.system.output_paths import check_outputs
from rcnn_runtime.system.tables import format_table

FORMAT_VERSION = 1
QUERIES: dict[str, system_info.Query] = {
    "system": system_info.get_platform_info,
    "packages": system_info.get_package_versions,
    "cache": libraries.describe_cache,
    "gpus": device_info.describe_gpus,
    "driver": device_info.describe_driver,
    "tensorrt": libraries.describe_tensorrt,
    "nvrtc": libraries.describe_nvrtc,
    "providers": libraries.list_execution_providers,
    "codecs": libraries.describe_codecs,
    "gstreamer": libraries.describe_gstreamer,
    "cameras": cameras.list_cameras,
}
_TITLES = {"gpus": "GPU", "tensorrt": "TensorRT", "nvrtc": "NVRTC", "gstreamer": "GStreamer"}
_FAILURE_STATUSES = ("wrong", "failed")


def check_installation(backend: str, device: str, timeout: float, json_path: Path | None) -> dict[str, Any]:
    """Return the report of `rcnn doctor` for these options, and also write it to `json_path`."""
    candidates = list_candidates(backend, device)
    check_outputs([(json_path, DOCTOR_REPORT)])
    report = run_diagnostics(candidates, timeout)
    write_report(report, json_path, DOCTOR_REPORT)
    return report


def run_diagnostics(candidates: Sequence[Candidate], timeout: float) -> dict[str, Any]:
    """Run `QUERIES` and check each of `candidates`, with `timeout` seconds for each subprocess.

    Returns:
        The JSON report, anonymized. It is `healthy` if no query failed, and at least one backend is usable
        and all usable ones are `ok`.
    """
    info, failures = system_info.collect_system_info(QUERIES, timeout)
    entries = [check_backend(candidate, len(info.get("gpus", ())), timeout) for candidate in candidates]
    for entry in entries:
        entry |= anonymize_json({key: entry[key] for key in ("detail", "warnings")})
    statuses = {entry["status"] for entry in entries} - {"unusable"}
    return {
        "format": FORMAT_VERSION,
        "healthy": statuses == {"ok"} and not failures,
        **anonymize_json({key: info.get(key) for key in QUERIES}),
        "unanswered": anonymize_json(failures),
        "backends": entries,
        "advice": anonymize_json(libraries.list_install_hints(info.get("packages", {}))),
    }


def format_report(report: dict[str, Any]) -> str:
    """Format the result of `run_diagnostics`: system information, backend checks, hints and a summary."""
    info_rows = []
    for key in QUERIES:
        title = _TITLES.get(key, key.capitalize())
        info_rows += [["" if index else title, line] for index, line in enumerate(_format_query(key, report))]
    check_rows = [["Backend", "Device", "Result", ""]]
    for entry in report["backends"]:
        status = entry["status"].upper() if entry["status"] in _FAILURE_STATUSES else entry["status"]
        detail = ": ".join(filter(None, [entry["precision"], entry["detail"]]))
        check_rows.append([entry["backend"], entry["device"], status, detail])
        check_rows += [["", "", "", warning] for warning in entry["warnings"]]
    tables = [*format_table(info_rows), "", *format_table(check_rows), ""]
    return "\n".join([*tables, *report["advice"], _format_summary(report)])


def _format_query(key: str, report: dict[str, Any]) -> list[str]:
    value = report[key]
    if key in report["unanswered"]:
        return [f"FAILED: {report['unanswered'][key]}"]
    if key == "system":
        return [value["os"], system_info.format_cpu_info(value), f"Python {value['python']}"]
    if key == "packages":
        versions = " ".join(f"{name}=={version}" for name, version in value.items())
        return textwrap.wrap(versions, 90, break_on_hyphens=False)
    if key == "providers":
        return [f"ONNX Runtime is built with {', '.join(value)}"]
    if key == "gpus":
        value = ["cuda:{}: {name}, sm{sm}, {memory_mib} MiB".format(i, **gpu) for i, gpu in enumerate(value)]
    return [value] if isinstance(value, str) else value or ["none found"]


def _format_summary(report: dict[str, Any]) -> str:
    if report["healthy"]:
        gpu_statuses = {entry["status"] for entry in report["backends"] if entry["device"] != "cpu"}
        note = " None can use the GPU: see above." if report["gpus"] and gpu_statuses == {"unusable"} else ""
        return f"Every usable backend matches the reference detections.{note}"
    if failed := [entry for entry in report["backends"] if entry["status"] in _FAILURE_STATUSES]:
        return f"Do not use {', '.join('{backend} on {device}'.format(**entry) for entry in failed)}."
    if report["unanswered"]:
        return "Part of this installation is broken: see FAILED above."
    return "No backend is usable."
