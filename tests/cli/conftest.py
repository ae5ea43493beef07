import sys

import pytest

from rcnn_cli.main import main


@pytest.fixture
def run_in_process(monkeypatch, capfd):
    """Run the command without starting Python again. Returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["rcnn", *map(str, arguments)])
        monkeypatch.setattr("rcnn_cli.main.set_progress_display", lambda _: None)
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code or 0, *capfd.readouterr()

    return run_command
