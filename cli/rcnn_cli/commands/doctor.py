"""`rcnn doctor`."""

from typing import Annotated

import typer

from rcnn_cli.options import Backends, Devices, Json


def run_command(
    json_path: Json = None,
    backend: Backends = "all",
    device: Devices = "auto",
    timeout: Annotated[
        int,
        typer.Option(min=1, max=86400, help="Each check's timeout in seconds; ten times that for TensorRT."),
    ] = 120,
) -> None:
    """Show what this machine can run, and test each backend on the bundled sample."""
    from rcnn_runtime.diagnostics.doctor.libraries import find_import_failure

    if failure := find_import_failure():
        raise SystemExit(f"error: {failure}")  # Printing an RcnnError needs the packages that failed.

    from rcnn_cli.console.reports import print_report
    from rcnn_runtime.diagnostics.doctor.report import check_installation, format_report

    report = check_installation(backend, device, timeout, json_path)
    print_report(format_report(report), report, json_path)
    raise typer.Exit(0 if report["healthy"] else 1)
