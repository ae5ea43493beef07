"""Image files in the formats and modes that users have."""

import struct
import zlib

import numpy as np
from PIL import Image

HEIC = b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic" + bytes(64)
"""A phone's photo that is truncated."""


def write_heic(path, image, **options):
    """Save a PIL `image` without loss."""
    from pillow_heif import register_heif_opener

    register_heif_opener()
    image.save(path, "HEIF", quality=-1, chroma=444, matrix_coefficients=0, **options)
    return path


def write_image_variants(directory, frame):
    """Save a BGR `frame` of at most 256 colours without loss. Returns each path and what a viewer shows."""
    plain, grey, exif = Image.fromarray(frame[..., ::-1]), frame[..., [1, 1, 1]], Image.Exif()
    exif[0x0112] = 6
    # Pillow's `quantize` may merge colours even when they all fit in the palette.
    palette, indices = np.unique(np.asarray(plain).reshape(-1, 3), axis=0, return_inverse=True)
    indexed = Image.fromarray(indices.reshape(frame.shape[:2]).astype(np.uint8))
    indexed.putpalette(palette.tobytes())
    variants = {
        "grey.png": (Image.fromarray(frame[..., 1]), grey),
        "deep.png": (Image.fromarray(frame[..., 1].astype(np.uint16) * 257), grey),
        "palette.gif": (indexed, frame),
        "alpha.png": (plain.convert("RGBA"), frame),
        "print.tif": (plain.convert("CMYK"), frame),
        "phone.png": (plain.transpose(Image.Transpose.ROTATE_90), frame),
        "猫 #1 50% фото.WEBP": (plain, frame),
    }
    for name, (image, _) in variants.items():
        image.save(directory / name, lossless=True, **({"exif": exif} if name == "phone.png" else {}))
    return {directory / name: np.ascontiguousarray(expected) for name, (_, expected) in variants.items()}


def write_oversized_png(path, side):
    """A small PNG file whose header claims a square of this `side`."""
    Image.new("RGB", (8, 8)).save(path, "PNG")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    return path
