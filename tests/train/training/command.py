"""Run `rcnn train` in this process, which has already imported torch."""

import torch
from typer.testing import CliRunner

from rcnn_cli.main import app


def run_train_command(*arguments):
    """Return the result, with its `stdout` and `stderr`. One thread makes the sums reproducible."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return CliRunner().invoke(app, ["train", *map(str, arguments)], catch_exceptions=False)
    finally:
        torch.set_num_threads(thread_count)
