"""Encoded images as input, and results as HTML, DataFrames and PIL images."""

import io
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import ExifTags, Image

from rcnn_edge import BuildResult, Detections, Detector, RcnnError
from rcnn_runtime.models.config import Size
from rcnn_runtime.pictures import to_frame
from tests.support.scenes import make_scene

MARKUP = "<b onclick='x'>a & b</b>"


def make_detections(count, name="cat"):
    boxes = np.tile(np.float32([10, 30, 40, 60]), (count, 1))
    return Detections(boxes, np.full(count, 0.5, np.float32), np.ones(count, np.int64), np.full(count, name))


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_bytes_and_file_objects_equal_their_file(suffix, tiny_onnx, tmp_path):
    path, exif = tmp_path / f"rotated{suffix}", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(make_scene(160, 120)).save(path, exif=exif)
    encoded = path.read_bytes()
    with Detector(tiny_onnx, backend="onnxruntime", score=None) as detector, path.open("rb") as file:
        expected = list(detector(path))
        assert expected
        for source in (encoded, bytearray(encoded), memoryview(encoded), io.BytesIO(encoded), file):
            assert list(detector(source)) == expected
        with pytest.raises(RcnnError, match=r"seek\(0\)"):
            detector(file)


def test_invalid_encoded_images_are_explained():
    closed, jpeg = io.BytesIO(), io.BytesIO()
    closed.close()
    Image.fromarray(make_scene(160, 120)).save(jpeg, "JPEG")
    for source, message in (
        (b"", "is empty"),
        (b"text", "not an image"),
        (jpeg.getvalue()[:900], "damaged"),
        (io.StringIO("text"), "text mode"),
        (closed, "closed file"),
    ):
        with pytest.raises(RcnnError, match=message):
            to_frame(source)


def test_user_text_stays_text_in_html():
    for result in (make_detections(1, MARKUP), BuildResult(Path(MARKUP), Size(4, 3), 1, "fp16", None)):
        document = ElementTree.fromstring(result._repr_html_())
        assert MARKUP in "".join(document.itertext())
        assert document.find(".//b") is None


@pytest.mark.parametrize("count", [0, 2, 130])
def test_the_table_has_a_row_for_each_detection(count):
    detections = make_detections(count)
    html, table = detections._repr_html_(), detections.to_pandas()
    assert html.count("<td>cat</td>") == min(count, 100) and ("30 more" in html) == (count == 130)
    assert list(table) == ["x1", "y1", "x2", "y2", "confidence", "class_id", "class_name"]
    assert table.to_numpy().tolist() == [[10, 30, 40, 60, 0.5, 1, "cat"]] * count


def test_to_pandas_names_the_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(RcnnError, match="pip install pandas"):
        make_detections(1).to_pandas()


def test_the_pil_image_is_rgb():
    image = make_detections(1).to_pil(Image.new("RGB", (200, 100), (200, 50, 0)))
    assert image.getpixel((199, 99)) == (200, 50, 0)
    assert image.getpixel((25, 60)) == (0x00, 0xC2, 0xFF)
