import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from rcnn_runtime.errors import SourceError
from rcnn_runtime.pictures import picture_size, read_image, to_frame
from tests.support.images import HEIC, write_heic, write_oversized_png

RGB = np.kron(np.random.default_rng(0).integers(0, 256, (3, 5, 3)), np.ones((16, 16, 1))).astype(np.uint8)
BGR, GREY = RGB[..., ::-1], RGB[..., 0]
RGB_IMAGE = Image.fromarray(RGB)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("plain.bmp", RGB_IMAGE, BGR),
        ("UPPER CASE 猫 [1].PNG", RGB_IMAGE, BGR),
        ("lossless.webp", RGB_IMAGE, BGR),
        ("palette.png", RGB_IMAGE.quantize(), BGR),
        ("palette.gif", RGB_IMAGE.quantize(), BGR),
        ("alpha.png", RGB_IMAGE.convert("RGBA"), BGR),
        ("cmyk.tif", RGB_IMAGE.convert("CMYK"), BGR),
        ("grey.png", Image.fromarray(GREY), GREY[..., None]),
        ("grey alpha.png", Image.fromarray(GREY).convert("LA"), GREY[..., None]),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None]),
        ("deep.pgm", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None]),
        ("deep.tiff", Image.fromarray(GREY.astype(">u2") * 257), GREY[..., None]),
        ("clear.png", Image.new("RGBA", RGB_IMAGE.size, (9, 9, 9, 0)), 255),
    ],
)
def test_every_format_and_mode_decodes_to_the_same_frame(tmp_path, name, image, expected):
    image.save(tmp_path / name, lossless=True)
    for frame in (to_frame(tmp_path / name), to_frame(str(tmp_path / name)), to_frame(image)):
        assert (frame.shape, frame.dtype) == (BGR.shape, np.uint8)
        assert frame.flags.c_contiguous and frame.flags.writeable
        assert (frame == expected).all()


def test_cmyk_jpeg_and_16_bit_colour(tmp_path):
    RGB_IMAGE.convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    assert np.abs(read_image(tmp_path / "a.jpg").astype(int) - BGR).max() <= 2
    cv2.imwrite(str(tmp_path / "a.png"), BGR.astype(np.uint16) * 257)
    assert (read_image(tmp_path / "a.png") == BGR).all()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, suffix, orientation):
    path, tagged = tmp_path / f"turned{suffix}", RGB_IMAGE.copy()
    tagged.getexif()[0x0112] = orientation
    tagged.save(path, exif=tagged.getexif(), quality=100, subsampling=0, lossless=True)
    expected = np.asarray(ImageOps.exif_transpose(tagged))[..., ::-1]
    assert picture_size(path) == expected.shape[1::-1]
    with path.open("rb") as file:
        for frame in (read_image(path), to_frame(Image.open(file))):
            assert np.abs(frame.astype(int) - expected).max() <= 4


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_heic_is_upright_whatever_its_name(tmp_path, orientation):
    tagged = RGB_IMAGE.copy()
    tagged.getexif()[0x0112] = orientation
    path = write_heic(tmp_path / "shared.jpg", tagged, exif=tagged.getexif().tobytes())
    expected = np.asarray(ImageOps.exif_transpose(tagged))[..., ::-1]
    assert picture_size(path) == expected.shape[1::-1]
    assert np.abs(read_image(path).astype(int) - expected).max() <= 2


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"keep_rgb": True}])
def test_a_jpeg_file_has_the_pixels_that_pillow_loads(tmp_path, mode, options):
    RGB_IMAGE.crop((0, 0, 77, 45)).convert(mode).save(tmp_path / "a.jpg", **options)
    with Image.open(tmp_path / "a.jpg") as image:
        np.testing.assert_array_equal(
            read_image(tmp_path / "a.jpg"), np.asarray(image.convert("RGB"))[..., ::-1]
        )


@pytest.mark.parametrize(("gain", "offset"), [(4, 0), (16, 0), (64, 0), (4, 7000), (8, 29000)])
@pytest.mark.parametrize("name", ["grey.png", "grey.tif", "grey.pgm", "bgr.png", "bgr.tif", "bgr.ppm"])
def test_a_narrow_range_in_16_bits_is_stretched(tmp_path, name, gain, offset):
    expected = cv2.resize(
        cv2.normalize(BGR if "bgr" in name else GREY, None, 0, 255, cv2.NORM_MINMAX),
        (320, 192),
        interpolation=cv2.INTER_NEAREST,
    )
    samples = expected.astype(np.uint16) * gain + offset
    samples[0, 0], expected[0, 0] = 0xFFFF, 255  # A hot pixel.
    cv2.imwrite(str(tmp_path / name), samples)
    with Image.open(tmp_path / name) as image:
        for frame in (read_image(tmp_path / name), to_frame(image)):
            assert (frame == np.atleast_3d(expected)).all()


def test_16_bit_special_cases(tmp_path):
    assert (to_frame(Image.fromarray(np.full((4, 4), 0x8000, np.uint16))) == 128).all()
    one_spot = np.full((200, 200), 7000, np.uint16)
    one_spot[5, 5] = 7100
    assert to_frame(Image.fromarray(one_spot))[5, 4:6, 0].tolist() == [0, 255]
    assert to_frame(Image.fromarray(np.int32([[-400, -200, 620]])))[0, :, 0].tolist() == [0, 50, 255]
    cv2.imwrite(str(tmp_path / "alpha.png"), np.uint16([[[0, 200, 1020, 0xFFFF], [0, 0, 0, 0]]]))
    assert read_image(tmp_path / "alpha.png").tolist() == [[[0, 50, 255], [255, 255, 255]]]


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_16_bit_colour_tiff_is_rotated_once(tmp_path, orientation):
    samples = cv2.normalize(BGR, None, 0, 255, cv2.NORM_MINMAX)
    content = cv2.imencode(".tif", samples.astype(np.uint16) * 4)[1].tobytes()
    # The entry for the planar configuration, which has its default value, becomes the orientation.
    entries = (struct.pack("<HHII", tag, 3, 1, value) for tag, value in [(284, 1), (0x0112, orientation)])
    (tmp_path / "a.tif").write_bytes(content.replace(*entries))
    np.testing.assert_array_equal(
        read_image(tmp_path / "a.tif"), np.rot90(samples, 2 if orientation == 3 else -1)
    )


def test_large_png_metadata_is_accepted(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * (2 << 20), zip=True)
    RGB_IMAGE.save(tmp_path / "a.png", icc_profile=bytes(2 << 20), pnginfo=text)
    assert (read_image(tmp_path / "a.png") == BGR).all()


def test_real_photos_in_all_orientations(data):
    first, *others = (read_image(path) for path in sorted((data / "exif").glob("*.jpg")))
    assert len(others) == 7
    assert all(cv2.absdiff(first, other).mean() < 5 for other in others)


def test_damaged_exif_is_ignored(tmp_path):
    RGB_IMAGE.save(tmp_path / "a.png", exif=b"Exif\0\0rubbish")
    assert (read_image(tmp_path / "a.png") == BGR).all()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".bmp", ".tif", ".gif"])
def test_truncated_file_is_named(tmp_path, suffix):
    path = tmp_path / f"cut{suffix}"
    RGB_IMAGE.save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(SourceError, match=r"cut\..* damaged"):
        read_image(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "not an image.*JPEG"),
        (HEIC, "is damaged"),
    ],
)
def test_an_invalid_file_is_explained(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    for read in (read_image, picture_size):
        with pytest.raises(SourceError, match=message):
            read(tmp_path / "a.jpg")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [12_000, 100_000])
def test_size_limit_is_read_from_the_header(tmp_path, side):
    path = write_oversized_png(tmp_path / "huge.png", side)
    with pytest.raises(SourceError, match="128,000,000 pixels"):
        read_image(path)


@pytest.mark.parametrize(
    "invalid",
    [None, b"x", [[1]], RGB / 255, GREY, RGB.transpose(2, 0, 1), RGB[None], RGB[:0], RGB_IMAGE.convert("F")],
)
def test_an_invalid_array_names_the_expected_type(invalid):
    with pytest.raises(SourceError, match="expected"):
        to_frame(invalid)


def test_arrays_are_copied_only_when_strided():
    assert to_frame(RGB) is RGB
    assert to_frame(BGR).flags.c_contiguous


def test_12_bit_colour_jpeg_2000_is_stretched(tmp_path):
    expected = np.zeros((64, 64, 3), np.uint8)
    expected[:, 32:] = (60, 120, 255)
    cv2.imwrite(str(path := tmp_path / "a.jp2"), expected.astype(np.uint16) * 16)
    assert read_image(path)[32, [8, 56]] == pytest.approx(expected[32, [8, 56]], abs=4)
