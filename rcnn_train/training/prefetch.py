"""An ordered `map` that computes its next results in threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Input = TypeVar("Input")
Result = TypeVar("Result")


def prefetch_map(
    function: Callable[[Input], Result], inputs: Iterable[Input], thread_count: int
) -> Generator[Result, None, None]:
    """Yield `function` of each of `inputs`, up to `2 * thread_count` ahead. Closing it ends the threads."""
    if not thread_count:
        yield from map(function, inputs)
        return
    executor = ThreadPoolExecutor(thread_count, "rcnn-loader")
    futures: deque[Future[Result]] = deque()
    try:
        for value in inputs:
            futures.append(executor.submit(function, value))
            if len(futures) > 2 * thread_count:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)
    finally:
        executor.shutdown(cancel_futures=True)
