import json
import re
import shlex
import sys
from importlib.metadata import Distribution

import pytest

from rcnn_runtime.cuda import install_hint
from rcnn_runtime.errors import MissingExtraError
from rcnn_runtime.system import installation
from rcnn_runtime.system.installation import require_extra

METADATA = """\
Name: rcnn-edge
Version: 7.1
Requires-Dist: numpy>=1.24
Requires-Dist: gradio<7,>=6.34; extra == 'demo'
Requires-Dist: uvicorn; extra == 'demo'
Requires-Dist: torch; extra == 'export'
"""
REQUIREMENTS = ["gradio<7,>=6.34", "uvicorn"]
GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc123", "requested_revision": "main"}}


@pytest.fixture
def get_install_command(tmp_path, monkeypatch):
    """The arguments of the command that installs a missing `demo` extra, for an installer's record."""

    def get_arguments(record, installer="pip"):
        (tmp_path / "METADATA").write_text(METADATA)
        (tmp_path / "INSTALLER").write_text(f"{installer}\n")
        if record:
            (tmp_path / "direct_url.json").write_text(json.dumps(record))
        monkeypatch.setattr(installation, "distributions", lambda name: [Distribution.at(tmp_path)])
        with pytest.raises(MissingExtraError) as caught, require_extra("demo", "The demo"):
            import no_such_module  # noqa: F401
        return shlex.split(str(caught.value).removeprefix("The demo needs no_such_module: run "))

    return get_arguments


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"url": "{url}", "dir_info": {}}, ["{path}[demo]"]),
        ({"url": "{url}", "dir_info": {"editable": True}}, ["-e", "{path}[demo]"]),
        ({"url": "{url}", "archive_info": {}}, ["{path}[demo]"]),
        ({"url": "{url}", **GIT}, ["rcnn-edge[demo] @ git+file://localhost{quoted}@abc123"]),
        ({"url": "ssh://git@a.test/r.git", **GIT}, ["rcnn-edge[demo] @ git+ssh://git@a.test/r.git@abc123"]),
        ({"url": "https://a.test/r.whl", "archive_info": {}}, ["rcnn-edge[demo] @ https://a.test/r.whl"]),
        ({"url": "{url}-deleted.whl", "archive_info": {}}, REQUIREMENTS),
        ({"url": "{url}-deleted", **GIT}, REQUIREMENTS),
        (None, REQUIREMENTS),
    ],
)
def test_the_command_names_where_the_project_came_from(get_install_command, tmp_path, record, expected):
    path = tmp_path / "Zoë's $HOME 100%"
    path.touch()
    fields = {"path": path, "url": path.as_uri(), "quoted": path.as_uri().removeprefix("file://")}
    arguments = get_install_command(record and record | {"url": record["url"].format(**fields)})
    assert arguments == [
        sys.executable,
        "-m",
        "pip",
        "install",
        *(argument.format(**fields) for argument in expected),
    ]


def test_uv_is_used_where_it_installed_the_project(get_install_command, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert get_install_command(None, "uv") == [
        "uv",
        "pip",
        "install",
        "--python",
        sys.executable,
        *REQUIREMENTS,
    ]
    (tmp_path / "uv").touch(0o755)
    assert get_install_command(None, "uv")[0] == str(tmp_path / "uv")


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("cu12", r"run .*\[cu12]"),
        ("jetpack7", r"install nvidia-jetpack.*\[jetpack7]"),
        (None, r"choose.*\[cu13]"),
    ],
)
def test_the_gpu_hint_names_the_extra_of_the_driver(monkeypatch, extra, expected):
    monkeypatch.setattr(installation, "distributions", lambda name: [])
    monkeypatch.setattr(install_hint, "get_cuda_extra", lambda: extra)
    assert re.match(expected, install_hint.format_gpu_install_hint())


def test_a_checkout_that_is_not_installed(monkeypatch):
    monkeypatch.setattr(installation, "distributions", lambda name: [])
    assert installation.get_version() == "source"
    assert installation.format_install_hint("demo") == 'run pip install ".[demo]" in the rcnn-edge directory'
