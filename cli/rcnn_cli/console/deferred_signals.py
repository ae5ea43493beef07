"""Lets a command finish its current step, and close its files, before a signal ends it."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rcnn_runtime.system.signals import get_stop_signals, handle_signals


@contextmanager
def defer_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether SIGINT or SIGTERM has arrived. A further SIGINT interrupts."""
    received: list[int] = []

    def record_signal(number: int) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    with handle_signals((signal.SIGINT, signal.SIGTERM), record_signal):
        yield lambda: bool(received)


@contextmanager
def stop_on_signal(stop: Callable[[], None], received: list[int]) -> Iterator[None]:
    """Call `stop` on a stop signal, and append its number to `received`. Repeating the signal kills."""

    def handle_signal(number: int) -> None:
        received.append(number)
        stop()
        signal.signal(number, signal.SIG_DFL)

    with handle_signals(get_stop_signals(), handle_signal):
        yield
