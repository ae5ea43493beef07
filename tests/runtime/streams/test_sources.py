from pathlib import Path

import cv2
import pytest

from rcnn_runtime.errors import SourceError
from rcnn_runtime.streams import redact, resolve_sources
from rcnn_runtime.streams.sources import read_sources_file
from tests.runtime.streams.fixtures import make_numbered_frame


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("rtsp://admin:p@ss@cam:554/a", "rtsp://***@cam:554/a"),
        ("rtsp://admin:a/b#c?d@cam/a", "rtsp://***@cam/a"),
        ("rtsp://admin:a ! b@cam/a", "rtsp://***@cam/a"),
        ("rtsp://admin:key=b@cam/a", "rtsp://***"),
        ("admin:pw@cam/a", "***@cam/a"),
        ("http://cam/v.cgi?user=a&pwd=x@y&n=1", "http://***&n=1"),
        ("http://cam/v.cgi?user=a&pwd=x&n=1", "http://cam/v.cgi?user=a&pwd=***&n=1"),
        ("rtsp://cam/user=a_password=x_channel=1", "rtsp://cam/user=a_password=***"),
        (
            'rtspsrc location=rtsp://a:b@cam user-pw="x y" ! q',
            "rtspsrc location=rtsp://***@cam user-pw=*** ! q",
        ),
        ("rtsp://cam:554/a?n=1", "rtsp://cam:554/a?n=1"),
        ("photos/icon@2x.png", "photos/icon@2x.png"),
    ],
)
def test_redaction(text, safe):
    assert redact(text) == safe


@pytest.mark.parametrize(
    ("inputs", "name", "kind", "address"),
    [
        (0, "0", "device", "/dev/video0"),
        ("yard=1", "yard", "device", "/dev/video1"),
        ('front door = "RTSP://cam/a?b=c"', "front door", "network", "rtsp://cam/a?b=c"),
        ("http://[::1]:80/a@b", "http://***@b", "network", "http://[::1]:80/a@b"),
        ({"a": "csi://1"}, "a", "pipeline", "nvarguscamerasrc sensor-id=1 ! "),
        ("videotestsrc pattern=1 ! queue", "videotestsrc pattern=1 ! queue", "pipeline", "videotestsrc pat"),
        ("a=videotestsrc pattern=1 ! queue", "a", "pipeline", "videotestsrc pattern=1 ! queue"),
        ("gst:videotestsrc pattern=1", "gst:videotestsrc pattern=1", "pipeline", "videotestsrc pattern=1"),
        ("env:DOOR", "DOOR", "network", "rtsp://a:b@cam/"),
    ],
)
def test_cameras(monkeypatch, inputs, name, kind, address):
    monkeypatch.setenv("DOOR", "rtsp://a:b@cam/")
    [source] = resolve_sources(inputs)
    assert (source.name, source.kind) == (name, kind) and source.address.startswith(address)


def test_files_directories_and_globs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["b.JPG", "a[1].png", "x=1.png", "in/c.png", ".cache/d.png", "._b.JPG"]:
        Path(name).parent.mkdir(exist_ok=True)
        cv2.imwrite(name, make_numbered_frame(0))
    Path("notes.txt").touch()

    def list_names(inputs):
        return [file.name for source in resolve_sources(inputs) for file in source.files]

    assert list_names(".") == ["a[1].png", "b.JPG", "x=1.png", "in/c.png"]
    assert list_names("**/*.png") == ["a[1].png", "in/c.png", "x=1.png"]
    assert list_names(["x=1.png", "a[1].png", Path("x=1.png")]) == ["x=1.png", "a[1].png"]
    assert list_names("mine=b.JPG") == ["mine"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "no source"),
        ("missing.mp4", "missing.mp4: no such file"),
        (Path("videotestsrc ! queue"), "no such file"),
        ("/dev/null", "is a pipe or device"),
        ("rtsp:/admin:hunter2@cam", "no such file"),
        ("rtps://admin:hunter2@cam", "expected rtsp://"),
        ("env:NOT_SET_ANYWHERE", "NOT_SET_ANYWHERE is not set"),
        (["a=0", "a=1"], "2 sources are called a"),
        (list(range(65)), "at most 64"),
        (1.5, "expected a path"),
    ],
)
def test_invalid_sources_are_refused(inputs, message):
    with pytest.raises(SourceError, match=message) as raised:
        resolve_sources(inputs)
    assert "hunter2" not in str(raised.value)


def test_an_address_given_as_the_list_keeps_its_password():
    with pytest.raises(SourceError, match=r"cannot read \*\*\*@cam/main: No such file"):
        read_sources_file(Path("rtsp://admin:hunter2@cam/main"))


def test_list_saved_on_windows(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeff# mine\r\n\r\ntür = rtsp://a:b#c@cam/ \r\n0\r\n".encode())
    assert [source.name for source in resolve_sources(read_sources_file(tmp_path / "a.txt"))] == ["tür", "0"]


@pytest.mark.parametrize("content", [b"\0 =a/*.png\n", "door=0\n".encode("utf-16-le")])
def test_a_list_with_zero_bytes_is_not_text(tmp_path, content):
    (tmp_path / "sources.txt").write_bytes(content)
    with pytest.raises(SourceError, match="not UTF-8"):
        read_sources_file(tmp_path / "sources.txt")
