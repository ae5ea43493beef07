"""`rcnn bench`."""

from typing import Annotated

import typer
from typer import Argument, Option

from rcnn_cli import options


def run_command(
    model: Annotated[str, Argument(help=options.MODEL_HELP)],
    source: Annotated[
        str | None, Option(help="An image, video, directory or camera. Default: the bundled clip.")
    ] = None,
    json_path: options.Json = None,
    frames: Annotated[int, Option(min=1, max=10_000, help="The number of frames to read from it.")] = 50,
    seconds: Annotated[int, Option(min=0, max=86400, help="The duration of each latency measurement.")] = 10,
    runs: Annotated[int, Option(min=1, max=1_000_000, help="The minimum run count. A p99 needs 300.")] = 5,
    cold: Annotated[bool, Option(help="Also time a cold start, which exports and builds again.")] = True,
    timeout: Annotated[int, Option(min=1, max=864_000, help="Extra seconds allowed for a backend.")] = 3600,
    transport: options.Transport = "tcp",
    trust: options.Trust = None,
    backend: options.Backends = "all",
    device: options.Devices = "auto",
    precision: options.Precision = "auto",
    arch: options.Arch = None,
    classes: options.Classes = None,
    config: options.Config = None,
) -> None:
    """Time a model on each usable backend: latency, throughput, stages, start-up and memory."""
    from rcnn_cli.console.reports import print_report
    from rcnn_runtime.diagnostics.benchmark.api import benchmark_model
    from rcnn_runtime.diagnostics.benchmark.report import format_report

    report = benchmark_model(
        model,
        source,
        json_path,
        frames=frames,
        seconds=seconds,
        runs=runs,
        cold=cold,
        timeout=timeout,
        transport=transport,
        trust=trust,
        backend=backend,
        device=device,
        precision=precision,
        arch=arch,
        classes=classes,
        config=config,
    )
    print_report(format_report(report), report, json_path)
    raise typer.Exit(int(any(result["status"] == "failed" for result in report["backends"])))
