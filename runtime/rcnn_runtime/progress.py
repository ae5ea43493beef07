"""Progress of long operations. Nothing is displayed unless a program calls `set_progress_display`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass
class ProgressTask:
    """The state of one operation. The operation updates it, and a display polls it."""

    description: str
    total: int | None
    """The number of items, or None if it is unknown."""
    completed: float = 0

    def advance(self, count: int = 1) -> None:
        """Add `count` completed items."""
        self.completed += count


ProgressDisplay = Callable[[ProgressTask], AbstractContextManager[object]]
_display: ProgressDisplay = nullcontext


def set_progress_display(display: ProgressDisplay) -> None:
    """Run each later operation inside the context `display(task)`."""
    global _display
    _display = display


@contextmanager
def report_progress(description: str, total: int | None, *, visible: bool = True) -> Iterator[ProgressTask]:
    """Yield a task for the block to update. With `total=1`, `completed` is a fraction and not a count."""
    task = ProgressTask(description, total)
    with _display(task) if visible else nullcontext():
        yield task


def iterate_with_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, and report each one as completed when the next is requested."""
    with report_progress(description, total) as task:
        for item in items:
            yield item
            task.advance()
