"""The example notebook, executed by IPython in this process."""

import sys

import nbformat
from IPython.core.formatters import DisplayFormatter
from IPython.core.interactiveshell import InteractiveShell

from tests.docs.pages import ROOT


def test_the_notebook_runs_and_displays_its_results(tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", as_version=4)
    nbformat.validate(notebook)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it.
    shell, outputs = InteractiveShell.instance(), []
    try:
        for cell in notebook.cells:
            if cell.cell_type == "code":
                execution = shell.run_cell(cell.source)
                execution.raise_error()
                outputs.append(DisplayFormatter().format(execution.result)[0])
    finally:
        InteractiveShell.clear_instance()
    detections, image, scores, _ = outputs
    assert "<td>person</td>" in detections["text/html"] and "<td>person</td>" in scores["text/html"]
    assert "image/png" in image
    assert shell.user_ns["scores"].ap50 > 0.95
