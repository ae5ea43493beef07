import re
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import cv2
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from rcnn_runtime.errors import SourceError
from rcnn_runtime.streams import resolve_sources
from rcnn_runtime.streams.sources import read_sources_file
from tests.runtime.streams.fixtures import make_numbered_frame

URL = "rtsp://admin:secret@127.0.0.1:554/main"
NAMES = ["door", "Bob's door", "Gate (north)", "Cam #1", "मुख्य द्वार", "ประตูหน้า", "In/Out @ gate", "7"]
SOURCES = [
    URL,
    "rtsp://admin:secret@127.0.0.1",
    'rtsp://admin:p@ss#="word@camera/main?channel=1',
    '"rtsp://admin:pass #word@camera/main"',
    "env:DOOR_URL",
    "0",
    "/dev/video2",
    "csi://0",
    "videotestsrc pattern=ball ! queue",
    'videotestsrc ! textoverlay text="Cam #1" ! queue',
    "gst:videotestsrc",
    "photos/",
    "photos/*.png",
    "photos/take #2.png",
]
COMMENT_TOKENS = ["@", "#", " ", "=", " = ", " ! ", '"', "'", "/", "\u2028", "1", "bob@127.0.0.2:80", URL]
comments = st.one_of(
    st.lists(st.sampled_from(COMMENT_TOKENS), max_size=6).map("".join),
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n"), max_size=12),
)


@pytest.fixture(autouse=True)
def _create_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOOR_URL", URL)
    Path("photos").mkdir()
    cv2.imwrite("photos/take #2.png", make_numbered_frame(0))
    cv2.imwrite("take #3.png", make_numbered_frame(0))


def parse_line(line):
    Path("cameras.txt").write_text(f"{line}\n", "utf-8")
    [source] = resolve_sources(read_sources_file(Path("cameras.txt")))
    return source


@settings(
    derandomize=True,
    max_examples=200,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    st.sampled_from(["", "door=", "front door=", *(f"{name} = " for name in NAMES)]),
    st.sampled_from(SOURCES),
    st.sampled_from([" ", "\t", "   "]),
    comments,
)
@example("door = ", URL, " ", " ask bob@127.0.0.2:80")
@example("", "0", " ", f"old = {URL}")
@example("", "take #3.png", " ", "old = 0")
@example("", "rtsp://admin:secret@camera", " ", " ask bob@127.0.0.2")
@example("front door=", "0", " ", " a ! b")
def test_no_comment_changes_the_source(prefix, source, whitespace, comment):
    if prefix == "front door=" and " ! " in source:
        prefix = "front door = "  # Otherwise it has the form of an element and its property.
    assert parse_line(f"{prefix}{source}{whitespace}#{comment}") == parse_line(f"{prefix}{source}")


@pytest.mark.parametrize("name", NAMES)
def test_any_name_works_in_a_file_and_as_an_argument(name):
    for source in (parse_line(f"{name} = {URL}  # 1080p@30"), *resolve_sources(f"{name} = {URL}")):
        assert (source.name, source.address) == (name, URL)


@pytest.mark.parametrize(
    ("line", "name", "address"),
    [
        ('"a = b # c" = 0 # webcam', "a = b # c", "/dev/video0"),
        ("a = 'rtsp://u:b #c@camera/main'  # yard", "a", "rtsp://u:b%20%23c@camera/main"),
        ("front door = videotestsrc pattern=1 ! queue # x", "front door", "videotestsrc pattern=1 ! queue"),
        ('a = textoverlay text="Cam #1" ! queue # x', "a", 'textoverlay text="Cam #1" ! queue'),
        ('a = "rtsp://u:p@ss#word@camera"', "a", "rtsp://u:p%40ss%23word@camera"),
        ("a = rtsp://u:p@ss#word@camera/", "a", "rtsp://u:p%40ss%23word@camera/"),
        ("photos/take #2.png", "photos/take #2.png", ""),
    ],
)
def test_quotes_and_existing_paths_keep_special_characters(line, name, address):
    source = parse_line(line)
    assert (source.name, source.address) == (name, address)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a = rtsp://admin:hunter #2@camera/main", "line 1: .* put the address in quotes"),
        ("a = rtsp://admin:hunter@x #2@camera/main", "line 1: .* put the address in quotes"),
        ("rtsp://admin:hunter@camera#bob@example.com", "line 1: .* put the address in quotes"),
        ("rtsp://admin:hunter@camera#bob@127.0.0.2:80  # yard", "line 1: .* put the address in quotes"),
        (f"photos #1 = {URL}", "line 1: .* quote the name"),
        ("door = # bob@127.0.0.2", "line 1: expected a source"),
        ("http://admin:hunter@camera/video?user=bob@127.0.0.2", "two possible hosts"),
        ("http://admin:hunter@127.0.0.1:80# ask bob@127.0.0.2", "two possible hosts"),
        ("rtsp://admin:hunter@camera# ask bob@127.0.0.2", "two possible hosts"),
        ("rtsp://admin:hunter@camera ; bob@127.0.0.2", "two possible hosts"),
        ("http://admin:hunter@camera?user=bob@127.0.0.2", "two possible hosts"),
        ("http://127.0.0.1:80?password=hunter&user=bob@127.0.0.2", "two possible hosts"),
        (f"; disabled = {URL}", "lists no sources"),
        ("admin:hunter@camera/video?channel=1", "no such file"),
        (f"missing.mp4 #old = {URL}", "missing.mp4: no such file"),
    ],
)
def test_an_ambiguous_line_is_refused_without_its_password(line, message):
    with pytest.raises(SourceError, match=message) as raised:
        parse_line(line)
    assert "hunter" not in str(raised.value)


@settings(
    derandomize=True,
    max_examples=200,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(st.text("ab1@:/?#&=! é[*", max_size=8))
@example("@a/")
def test_any_password_reaches_the_camera_and_nothing_else(middle):
    password = f"Qq{middle}Zz"
    try:
        [source] = resolve_sources(f"rtsp://admin:{password}@127.0.0.1:554/main")
    except SourceError as error:
        assert "%40" in str(error) and re.search(r"@\w+(/|:1|\?\w+=|.* )", password)
        [source] = resolve_sources(f"rtsp://admin:{password.replace('@', quote('@'))}@127.0.0.1:554/main")
    url = urlsplit(source.address)
    assert (url.hostname, url.path, unquote(url.password)) == ("127.0.0.1", "/main", password)
    assert "Qq" not in repr(source) and "Zz" not in repr(source)
