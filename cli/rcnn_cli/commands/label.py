import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rcnn_cli import options


def run_command(
    footage: Annotated[list[Path], Argument(help="Videos, images, or directories of either.")],
    out: Annotated[Path, Option(help="A new directory for the COCO data set.")],
    teacher: Annotated[
        str, Option(help="A Hugging Face object detector: a repo or a directory.")
    ] = "facebook/detr-resnet-50",
    only: Annotated[str, Option(metavar="A,B", help="Label only these classes.")] = "",
    score: Annotated[float, Option(min=0, max=1, help="The minimum score of a label.")] = 0.8,
    count: Annotated[
        int | None,
        Option(min=1, help="The number of frames to select. Default: 200, or all with --step."),
    ] = None,
    start: Annotated[int, Option(min=0, help="The first frame of each video, counted from 0.")] = 0,
    stop: Annotated[int | None, Option(min=1, help="Stop each video before this frame.")] = None,
    step: Annotated[int | None, Option(min=1, help="Take every Nth frame of each video.")] = None,
    device: options.Device = "auto",
) -> None:
    """Select diverse frames from videos and images, and label them with a teacher model."""
    from rcnn_runtime.log import log
    from rcnn_runtime.system.formatting import format_count, format_list
    from rcnn_train.labelling import label_footage

    class_names = [name for name in only.split(",") if name.strip()]
    image_count, box_counts = label_footage(
        footage,
        out,
        teacher=teacher,
        only=class_names,
        score=score,
        count=count,
        start=start,
        stop=stop,
        step=step,
        device=device,
    )
    images, boxes = format_count(image_count, "model-labelled image"), format_count(box_counts.total(), "box")
    print(f"Wrote {images} with {boxes} to {out}")
    if not box_counts:
        log.warning("The teacher detected nothing; try a lower --score or another --teacher.")
        return
    print("Classes:", format_list(f"{name} {box_count:,}" for name, box_count in box_counts.most_common()))
    print(f"Check them: rcnn data {shlex.quote(str(out))} --sheet examples.jpg")
    print(f"Then train: rcnn train {shlex.quote(str(out))} --out run")
