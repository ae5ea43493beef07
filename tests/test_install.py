"""install.py's commands, and the requirements of each platform. `.ci/installs` runs real installations."""

import sys
from pathlib import Path

import pytest

import install
from rcnn_runtime.cuda import device_info

tomllib = pytest.importorskip("tomllib")
Requirement = pytest.importorskip("packaging.requirements").Requirement

PROJECT = tomllib.loads((install.ROOT / "pyproject.toml").read_text("utf-8"))["project"]


@pytest.fixture
def run_installer(tmp_path, monkeypatch):
    """Return the arguments of each uv command that install.py runs on a machine with `cuda_extra`."""
    monkeypatch.setattr(install, "ENVIRONMENT", tmp_path)
    monkeypatch.setattr(install, "find_uv", lambda _directory: "uv")

    def run_main(*arguments, cuda_extra=None):
        commands = []
        monkeypatch.setattr(install, "run_command", lambda *words: commands.append(" ".join(map(str, words))))
        monkeypatch.setattr(install, "run_path", lambda _path: {"get_cuda_extra": lambda: cuda_extra})
        monkeypatch.setattr(sys, "argv", ["install.py", *arguments])
        install.main()
        return commands

    return run_main


@pytest.mark.parametrize(
    ("arguments", "cuda_extra", "expected"),
    [
        ([], "cu13", "rcnn-edge . pip"),
        (["dev"], None, "--editable .[dev]"),
        (["gpu"], "cu13", " .[cu13,export] "),
        (["gpu"], "cu12", "rcnn-edge .[cu12] "),
        (["all,gpu"], "cu12", "--torch-backend cu126 --reinstall-package rcnn-edge .[all,cu12]"),
        (["demo", "gpu"], "jetpack6", " .[demo,jetpack6] "),
    ],
)
def test_gpu_becomes_the_extras_of_the_driver(run_installer, arguments, cuda_extra, expected):
    create_command, install_command = run_installer(*arguments, cuda_extra=cuda_extra)
    assert expected in install_command
    assert ("--system-site-packages" in create_command) == (cuda_extra == "jetpack6")


def test_gpu_without_a_driver_is_an_error(run_installer):
    with pytest.raises(SystemExit, match="no NVIDIA driver"):
        run_installer("gpu")


def test_an_existing_environment_is_kept_unless_its_python_is_too_new(run_installer, tmp_path):
    (tmp_path / "pyvenv.cfg").write_text("home = /usr/bin\nversion_info = 3.10.12\n")
    assert [command.split()[1] for command in run_installer()] == ["pip"]
    (tmp_path / "pyvenv.cfg").write_text("home = /usr/bin\nversion = 3.15.1\n")
    with pytest.raises(SystemExit, match=r"has Python 3\.15, and rcnn-edge needs 3\.14"):
        run_installer()


@pytest.mark.parametrize(
    ("release", "cuda_version", "expected"),
    [
        (None, None, None),
        (None, (11, 8), None),
        (None, (12, 6), "cu12"),
        (None, (13, 0), "cu13"),
        (None, (14, 0), "cu13"),
        ("# R35 (release), REVISION: 6.0, GCID: 1", (11, 4), None),
        ("# R36 (release), REVISION: 4.3, GCID: 1", (12, 6), "jetpack6"),
        ("# R38 (release), REVISION: 2.0, GCID: 1", (13, 0), "jetpack7"),
    ],
)
def test_the_extra_follows_the_driver(tmp_path, monkeypatch, release, cuda_version, expected):
    monkeypatch.setattr(device_info, "JETSON_RELEASE_FILE", path := tmp_path / "nv_tegra_release")
    monkeypatch.setattr(device_info, "get_driver_cuda_version", lambda: cuda_version)
    if release:
        path.write_text(release)
    assert device_info.get_cuda_extra() == expected


def test_the_python_version_file_names_the_newest_supported_release():
    minor = int(Path(install.ROOT, ".python-version").read_text().removeprefix("3."))
    assert PROJECT["requires-python"] == f">=3.10,<3.{minor + 1}"


def select_onnx_runtimes(lines, system, machine, python):
    platform = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    requirements = [Requirement(line) for line in lines if line.startswith("onnxruntime")]
    return [requirement for requirement in requirements if requirement.marker.evaluate(platform)]


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        (("linux", "x86_64", "3.10"), "onnxruntime-gpu"),
        (("win32", "AMD64", "3.14"), "onnxruntime-gpu"),
        (("linux", "aarch64", "3.12"), "onnxruntime-gpu"),
        (("linux", "aarch64", "3.10"), "onnxruntime"),
        (("darwin", "arm64", "3.14"), "onnxruntime"),
        (("darwin", "x86_64", "3.14"), "onnxruntime"),
        (("win32", "ARM64", "3.14"), "onnxruntime"),
    ],
)
def test_each_platform_gets_one_onnx_runtime(platform, expected):
    assert [requirement.name for requirement in select_onnx_runtimes(PROJECT["dependencies"], *platform)] == [
        expected
    ]


@pytest.mark.parametrize(("extra", "expected"), [("cu12", "1.26.0"), ("cu13", "1.32.0"), ("rtx", "1.32.0")])
def test_a_gpu_extra_brings_an_onnx_runtime_for_its_cuda_with_its_libraries(extra, expected):
    (requirement,) = select_onnx_runtimes(PROJECT["optional-dependencies"][extra], "linux", "x86_64", "3.14")
    assert requirement.extras == {"cuda", "cudnn"}
    assert list(requirement.specifier.filter(["1.26.0", "1.27.0", "1.32.0"])) == [expected]
