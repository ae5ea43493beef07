"""What `rcnn detect` shows while it runs: a bar for files, a panel for cameras, or plain lines in a log."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich import box, progress
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from rcnn_runtime.errors import SourceError
from rcnn_runtime.log import log
from rcnn_runtime.streams import Source, Statistics, Stream, video_info
from rcnn_runtime.system.formatting import format_count
from rcnn_runtime.system.redaction import escape_unprintable

LOG_INTERVAL_SECONDS = 10.0
_MAX_PROBED_VIDEOS = 20
_STATE_COLOURS = {"connecting": "yellow", "running": "green", "reconnecting": "red", "finished": "dim"}


@contextmanager
def show_stream_progress(stream: Stream, *, json_on_stdout: bool) -> Iterator[None]:
    """Display the progress of `stream` on standard error while the block runs."""
    # JSON on the same terminal would corrupt a live display.
    if sys.stderr.isatty() and not (json_on_stdout and sys.stdout.isatty()):
        live = stream.has_cameras
        render_view = (lambda: render_panel(stream.statistics)) if live else _create_bar_renderer(stream)
        with Live(
            console=Console(stderr=True),
            get_renderable=render_view,
            transient=not live,
            redirect_stdout=False,
        ):
            yield
        return
    done_event = threading.Event()

    def log_statistics() -> None:
        while not done_event.wait(LOG_INTERVAL_SECONDS):
            for source in stream.statistics.values():
                log.info("%s", format_statistics(source))

    threading.Thread(target=log_statistics, daemon=True).start()
    try:
        yield
    finally:
        done_event.set()


def format_statistics(source: Statistics) -> str:
    """Return one source's statistics as a line for the log."""
    frame_count = format_count(source.frames, "frame")
    text = f"{escape_unprintable(source.name)}: {source.state}, {frame_count}, {source.fps:.1f} fps"
    if source.live:
        text += f", age {source.age * 1000:.0f} ms, {source.dropped} dropped"
        text += f", {format_count(source.reconnections, 'reconnection')}"
    return f"{text} ({source.error})" if source.error else text


def render_panel(statistics: dict[str, Statistics]) -> RenderableType:
    """Return a table of each source's `statistics`, followed by the cameras' errors."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    table.add_column("Source", overflow="fold")
    table.add_column("State", no_wrap=True)
    for heading in ("fps", "Age ms", "Dropped", "Reconnects"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Decoder", overflow="fold")
    for source in statistics.values():
        table.add_row(
            Text(escape_unprintable(source.name), "bold"),
            Text(source.state, _STATE_COLOURS[source.state]),
            f"{source.fps:.1f}",
            f"{source.age * 1000:.0f}" if source.live and source.frames else "",
            str(source.dropped),
            str(source.reconnections),
            Text(source.decoder),
        )
    errors = [
        Text(f"{escape_unprintable(source.name)}: {source.error}", "red", no_wrap=True, overflow="ellipsis")
        for source in statistics.values()
        if source.state == "reconnecting"
    ]
    # The empty line takes the terminal's echo of Ctrl-C, which would wrap after a full one.
    return Group(table, *errors, "")


def _create_bar_renderer(stream: Stream) -> Callable[[], RenderableType]:
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("frames  {task.description}"),
        progress.TimeRemainingColumn(),
    )
    task = bar.add_task("", total=_count_frames(stream.sources, stream.max_frames))

    def render_view() -> RenderableType:
        sources = stream.statistics.values()
        rate = f"{sum(source.fps for source in sources):.1f} fps"
        bar.update(task, completed=sum(source.frames for source in sources), description=rate)
        return bar

    return render_view


def _count_frames(sources: list[Source], max_frames: int | None) -> int | None:
    """Return the expected number of results, or None if it is unknown or would be slow to determine."""
    limit = max_frames or sys.maxsize
    videos = [file for source in sources for file in source.files if not file.is_image]
    if len(videos) > _MAX_PROBED_VIDEOS:
        return None
    total = sum(min(sum(file.is_image for file in source.files), limit) for source in sources)
    for file in videos:
        with suppress(SourceError):
            if (frame_count := video_info(file.path).frames) is None:
                return None
            total += min(frame_count, limit)
    return total
