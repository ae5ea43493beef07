"""The `rcnn` logger. It prints to standard error unless a program replaces its handler or level."""

import logging
import sys


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up for each line, because a progress bar swaps `sys.stderr` to keep lines above itself.
        print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("rcnn")
log.addHandler(_StderrHandler())
log.setLevel(log.level or logging.INFO)
log.propagate = False
