"""The signals that request a graceful shutdown, and temporary handlers for them."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager


def get_stop_signals() -> list[signal.Signals]:
    """Return SIGINT, SIGTERM and, unless nohup has set it to be ignored, SIGHUP."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals


@contextmanager
def handle_signals(signals: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    """Call `handler(signal_number)` for each of `signals` during the block, then restore the old handlers.

    It does nothing outside the main thread, where Python cannot install a handler.
    """
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in signals:
                previous = signal.signal(signal_number, lambda number, _: handler(number))
                # None is a handler that a C library installed, which Python cannot restore.
                stack.callback(signal.signal, signal_number, previous or signal.SIG_DFL)
        yield
