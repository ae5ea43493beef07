import fcntl
import getpass
import json
import platform
import socket
import struct
import sys
from importlib.util import find_spec

import pytest

from rcnn_runtime.diagnostics import system_info
from rcnn_runtime.diagnostics.doctor import cameras, libraries, report
from rcnn_runtime.diagnostics.doctor.privacy import anonymize_json
from tests.cli.faults import base_install

BLOCK_NETWORK = """
    def block_network(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyaddr", "socket.sendto"):
            raise SystemExit(f"{event} {arguments}")
    sys.addaudithook(block_network)
"""
CRASH_ON_IMPORT = """
    import os, socket
    print(os.path.expanduser("~/lib.so"), "of margarethe@" + socket.gethostname(), end=" ")
    print("rtsp://a:hunter2@cam", flush=True)
    os._exit(139)
"""


@pytest.mark.skipif(not find_spec("openvino"), reason="needs a second backend")
def test_backend_crash_is_reported_anonymously_and_next_backend_is_checked(rcnn, tmp_path):
    environment = base_install(tmp_path, sitecustomize=BLOCK_NETWORK, openvino=CRASH_ON_IMPORT)
    environment |= {"HOME": str(tmp_path / "my home"), "LOGNAME": "margarethe"}
    process = rcnn("doctor", "--device", "cpu", "--json", tmp_path / "report.json", env=environment)
    saved = json.loads((tmp_path / "report.json").read_text())
    openvino, onnxruntime, torch = saved["backends"]
    assert (process.returncode, saved["healthy"], saved["unanswered"]) == (1, False, {})
    assert openvino["status"] == "failed" and "status 139" in openvino["detail"]
    assert onnxruntime["status"] == "ok" and onnxruntime["detail"].startswith("100.0% of")
    assert torch["status"] == "unusable" and "[export]" in torch["detail"]
    assert "CPU" in saved["providers"] and "h264" in saved["codecs"][0] and "onnx" in saved["packages"]
    assert "~/lib.so of <user>@" in process.stdout and process.stdout.endswith(
        "Do not use openvino on cpu.\n"
    )
    for secret in ("my home", "margarethe", "hunter2", f"@{socket.gethostname()}"):
        assert secret not in process.stdout + process.stderr + json.dumps(saved)


def test_opencv_import_failure_is_reported_in_one_line(rcnn, tmp_path):
    process = rcnn(
        "doctor", env=base_install(tmp_path, cv2="raise ImportError('/home/ann/libGL.so.1 is missing')")
    )
    (line,) = process.stderr.splitlines()
    assert (
        process.returncode == 1 and "(~/libGL.so.1 is missing)" in line and libraries.OPENCV_PACKAGE in line
    )


@pytest.mark.parametrize(
    ("statuses", "healthy", "summary"),
    [
        (["ok", "unusable"], True, "Every usable backend matches the reference detections."),
        (["ok", "wrong"], False, "Do not use wrong on cpu."),
        (["unusable"], False, "No backend is usable."),
    ],
)
def test_health_and_summary(monkeypatch, statuses, healthy, summary):
    def fake_check_backend(status, *_):
        return {"backend": status, "device": "cpu", "status": status, "detail": "", "warnings": []}

    monkeypatch.setattr(system_info, "collect_system_info", lambda *_: ({}, {}))
    monkeypatch.setattr(report, "check_backend", fake_check_backend)
    result = report.run_diagnostics(statuses, 1)
    assert (result["healthy"], report._format_summary(result)) == (healthy, summary)


def test_crashing_query_does_not_affect_other_queries():
    results, failures = system_info.collect_system_info(
        {"a": platform.system, "b": sys.exit, "c": platform.machine}, 60
    )
    assert results == {"a": platform.system(), "c": platform.machine()}
    assert failures == {"b": "it crashed (status 0)"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cannot open /srv/ann/x/lib.so", "cannot open ~/x/lib.so"),
        ("/srv/anna and planning", "/srv/anna and planning"),
        (r"'C:\\Users\\bob\\a.dll', /Users/bob/b and /home/bob/c", r"'~\\a.dll', ~/b and ~/c"),
        ("/tmp/cache_Ann/x on LAB-7.example.org, or lab-7", "/tmp/cache_<user>/x on <host>, or <host>"),
        ("proxy http://ann:p@ss/w@proxy:3128 failed", "proxy http://***@proxy:3128 failed"),
        (
            "run pip install 'x[a] @ git+https://h.org/x@4f2'",
            "run pip install 'x[a] @ git+https://h.org/x@4f2'",
        ),
        ("run pip install git+https://u:pw@h.org/x@4f2", "run pip install git+https://***@h.org/x@4f2"),
    ],
)
def test_anonymization(monkeypatch, text, expected):
    monkeypatch.setenv("HOME", "/srv/ann")
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(socket, "gethostname", lambda: "lab-7.example.org")
    assert anonymize_json({"ann": [text, 1]}) == {"ann": [expected, 1]}


def test_default_names_and_root_home_directory_are_not_replaced(monkeypatch):
    monkeypatch.setenv("HOME", "/")
    monkeypatch.setattr(getpass, "getuser", lambda: "nvidia")
    monkeypatch.setattr(socket, "gethostname", lambda: "ubuntu")
    assert anonymize_json(text := "NVIDIA Jetson, Ubuntu 22.04, /usr/lib") == text


def test_only_capture_nodes_are_listed_as_cameras(tmp_path, monkeypatch):
    nodes = {
        0: (b"tegra-video", b"vi-output, imx219", 0x04200001),
        2: (b"uvcvideo", b"C920", 0x04200001),
        3: (b"uvcvideo", b"C920", 0x04A00000),  # Metadata.
        4: None,
        10: (b"uvcvideo", b"Caf\xc3\xa9", 0x04200001),
        11: (b"codec", b"decoder", 0x04204000),
    }
    for number in nodes:
        (tmp_path / f"video{number}").write_text(str(number))

    def fake_ioctl(descriptor, request, buffer):
        assert request == (2 << 30 | len(buffer) << 16 | ord("V") << 8) and len(buffer) == 104
        with open(descriptor, closefd=False) as file:
            if not (node := nodes[int(file.read())]):
                raise PermissionError(13, "Permission denied")
        return node[0].ljust(16, b"\0") + node[1].ljust(64, b"\0") + struct.pack("6I", 0, 1, node[2], 0, 0, 0)

    monkeypatch.setattr(cameras, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(fcntl, "ioctl", fake_ioctl)
    assert cameras.list_cameras() == [
        "csi://0: vi-output, imx219 (tegra-video)",
        "2: C920 (uvcvideo)",
        "4: cannot be opened (Permission denied): join the group video, then log in again",
        "10: Café (uvcvideo)",
    ]


def test_conflicting_packages_are_reported():
    packages = dict.fromkeys(["onnxruntime", "onnxruntime-gpu", libraries.OPENCV_PACKAGE], "1")
    (hint,) = [line for line in libraries.list_install_hints(packages) if "overwrite" in line]
    assert hint.startswith("onnxruntime and onnxruntime-gpu")
