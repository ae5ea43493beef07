import pytest

from rcnn_cli.console.progress_bar import show_progress_bar
from rcnn_runtime import progress


@pytest.mark.parametrize(
    ("display", "is_terminal", "is_shown"),
    [(show_progress_bar, True, True), (show_progress_bar, False, False), (None, True, False)],
)
def test_the_bar_needs_a_display_and_a_terminal(display, is_terminal, is_shown, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    if display:
        monkeypatch.setattr(progress, "_display", display)
    assert list(progress.iterate_with_progress("abc", "Reading", 3)) == ["a", "b", "c"]
    output = capsys.readouterr()
    assert not output.out
    assert ("Reading" in output.err and "3/3" in output.err) if is_shown else not output.err
