"""Work in other threads."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")


def run_in_background(work: Callable[[], None]) -> Future[None]:
    """Run `work` in a daemon thread which, unlike an executor's, does not keep the program from exiting."""
    future: Future[None] = Future()

    def run_work() -> None:
        try:
            work()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_work, daemon=True).start()
    return future


def map_in_background(
    function: Callable[[_Input], _Output], values: Iterator[_Input], lookahead: int
) -> Generator[_Output, None, None]:
    """As `map`, but `function` runs in another thread while up to `lookahead` further `values` are produced.

    An error from `values` is raised after the results that precede it.
    """
    pending: deque[Future[_Output]] = deque()
    failure = None
    with ThreadPoolExecutor(1, function.__name__) as pool:
        while True:
            try:
                pending.append(pool.submit(function, next(values)))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            if len(pending) > lookahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    if failure:
        raise failure
