"""A progress bar on standard error, shown only on a terminal."""

from contextlib import AbstractContextManager, nullcontext

from rcnn_runtime.progress import ProgressTask


def show_progress_bar(task: ProgressTask) -> AbstractContextManager[object]:
    """Return a context that displays `task`."""
    from rich.console import Console
    from rich.live import Live
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    if not console.is_terminal:
        return nullcontext()
    count_columns = [] if task.total == 1 else [MofNCompleteColumn()]
    bar = Progress(*Progress.get_default_columns(), *count_columns, console=console)
    task_id = bar.add_task(task.description, total=task.total)

    def render_bar() -> Progress:
        bar.update(task_id, completed=task.completed, description=task.description)
        return bar

    return Live(console=console, get_renderable=render_bar, transient=True, refresh_per_second=10)
