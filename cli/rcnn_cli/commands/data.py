from pathlib import Path
from typing import Annotated

from typer import Option

from rcnn_cli import options


def run_command(
    data: options.Datasets,
    images: options.Images = None,
    json_path: options.Json = None,
    sheet: Annotated[Path | None, Option(help="Draw labelled examples into this .jpg or .png.")] = None,
    examples: Annotated[int, Option(min=1, max=100, help="The number of images in --sheet.")] = 16,
    quick: Annotated[bool, Option("--quick", help="Skip the full decode and the duplicate check.")] = False,
) -> None:
    """Report a data set's statistics and the problems in its labels."""
    from rcnn_cli.console.reports import print_report
    from rcnn_runtime.log import log
    from rcnn_runtime.system.formatting import format_count
    from rcnn_train.data.inspection import inspect_data
    from rcnn_train.data.report import format_summary

    result = inspect_data(
        data, images=images, json_path=json_path, sheet=sheet, examples=examples, quick=quick
    )
    print_report(format_summary(result.summary), result.summary, json_path)
    if result.seeded_split_sizes:
        train_count, val_count = result.seeded_split_sizes
        train_images = format_count(train_count, "image")
        log.info("With no val split, rcnn train trains on %s and holds out %d.", train_images, val_count)
    if sheet:
        log.info("Examples: %s", sheet)
