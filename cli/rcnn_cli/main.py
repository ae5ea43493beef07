"""Registers the subcommands, and reports a user's error in one line."""

import pkgutil
import signal
import sys
from importlib import import_module
from typing import Annotated, Any

import typer

from rcnn_cli import commands
from rcnn_cli.console.progress_bar import show_progress_bar
from rcnn_runtime.errors import RcnnError
from rcnn_runtime.progress import set_progress_display
from rcnn_runtime.system.signals import get_stop_signals, handle_signals

app = typer.Typer(
    help="Faster R-CNN from labelled images to a live camera.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from rcnn_runtime.system.installation import get_version

        print("rcnn-edge", get_version())
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


for module in pkgutil.iter_modules(commands.__path__):
    app.command(module.name)(import_module(f"{commands.__name__}.{module.name}").run_command)


# Typer does not export it, and takes it from Click or from its own copy according to the release.
_UsageError: Any = typer.BadParameter.__base__


def main() -> None:
    """Run the command line, and exit with its status."""
    set_progress_display(show_progress_bar)
    # As Ctrl-C does, so that child processes are ended and unfinished files are removed.
    signals = set(get_stop_signals()) - {signal.SIGINT}
    try:
        with handle_signals(signals, lambda number: sys.exit(128 + number)):
            sys.exit(app(None if sys.argv[1:] else ["--help"], prog_name="rcnn", standalone_mode=False))
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "rcnn"
        _exit_with_error(f"{error.format_message()}\nSee {command} --help", error.exit_code)
    except typer.Abort:
        _exit_with_error("the input ended too early", 1)
    except (RcnnError, OSError) as error:
        _exit_with_error(str(error), 1)


def _exit_with_error(message: str, status: int) -> None:
    from rcnn_runtime.system.redaction import escape_unprintable

    print("error:", "\n".join(map(escape_unprintable, message.split("\n"))), file=sys.stderr)
    sys.exit(status)
