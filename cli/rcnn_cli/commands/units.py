import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rcnn_cli import options
from rcnn_runtime.errors import RcnnError


def run_command(
    model: Annotated[str, Argument(help="A torchvision builder name, or a .safetensors or .pth file.")],
    data: options.Data,
    out: Annotated[Path, Option(help="The image grid to write, a .png or .jpg.")],
    layer: Annotated[str, Option(help="pool5, fc6 or fc7.")] = "pool5",
    units: Annotated[
        str,
        Option(metavar="A,B,C", help="Channels, from 0. Default: six distinct, highly active ones."),
    ] = "",
    at: Annotated[
        str, Option(metavar="ROW,COLUMN", help="pool5's bin, from 0. By default the middle one.")
    ] = "",
    top: Annotated[int, Option(min=1, max=32, help="The number of regions per unit.")] = 16,
    split: options.Split = None,
    max_images: Annotated[int | None, Option(min=1, help="The limit on images to search.")] = None,
    images: options.Images = None,
    device: options.Device = "auto",
    arch: options.Arch = None,
    config: options.Config = None,
) -> None:
    """Draw the regions with the highest activations of a layer's units."""
    from rcnn_runtime.log import log
    from rcnn_runtime.system.installation import require_extra

    channels, bin_position = _parse_integers("--units", units), _parse_integers("--at", at)
    with require_extra("export", "rcnn units"):
        from rcnn_train.units import visualize_units

    shown, image_count = visualize_units(
        model,
        data,
        out,
        layer=layer,
        units=channels,
        at=bin_position,
        top=top,
        split=split,
        max_images=max_images,
        images=images,
        device=device,
        arch=arch,
        config=config,
    )
    shown_channels = ",".join(map(str, shown.channels))
    log.info("Wrote %s: %s units %s, from %s images", out, shown.layer, shown_channels, f"{image_count:,}")


def _parse_integers(option: str, text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not all(re.fullmatch(r"[0-9]{1,9}", part) for part in parts):
        raise RcnnError(f"{option} takes whole numbers from 0, such as 3,4; not {text!r}")
    return list(map(int, parts))
