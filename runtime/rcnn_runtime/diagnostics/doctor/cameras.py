"""Lists the local V4L2 cameras, without starting one or contacting a network."""

import os
import struct
import sys
from pathlib import Path

DEVICE_DIRECTORY = Path("/dev")

# From the kernel's videodev2.h: driver, card, bus_info, version, capabilities, device_caps.
_V4L2_CAPABILITY = struct.Struct("16s32s32sIII12x")
_VIDIOC_QUERYCAP = 0x80685600
_CAPTURE_FLAGS = 0x1 | 0x1000  # V4L2_CAP_VIDEO_CAPTURE and its MPLANE variant.
_OUTPUT_FLAGS = 0x2 | 0x2000  # V4L2_CAP_VIDEO_OUTPUT and its MPLANE variant.


def list_cameras() -> list[str]:
    """Return one line per camera, with the source that opens it (`2` or `csi://0`), its name and driver."""
    if sys.platform != "linux":
        return ["not listed: webcams are read on Linux only"]
    suffixes = [path.name.removeprefix("video") for path in DEVICE_DIRECTORY.glob("video*")]
    lines, csi_count = [], 0
    for source in sorted(filter(str.isdecimal, suffixes), key=int):
        try:
            driver, card, capabilities = _query_capabilities(DEVICE_DIRECTORY / f"video{source}")
        except OSError as error:
            hint = ": join the group video, then log in again" if isinstance(error, PermissionError) else ""
            lines.append(f"{source}: cannot be opened ({error.strerror}){hint}")
            continue
        # A webcam has a second node for metadata, and a hardware codec's nodes also accept frames.
        if not capabilities & _CAPTURE_FLAGS or capabilities & _OUTPUT_FLAGS:
            continue
        if driver == "tegra-video":  # The node outputs raw Bayer frames, which only Argus demosaics.
            source = f"csi://{csi_count}"
            csi_count += 1
        lines.append(f"{source}: {card} ({driver})")
    return lines


def _query_capabilities(path: Path) -> tuple[str, str, int]:
    """Return the driver name, card name and capability flags of a V4L2 device node."""
    import fcntl

    descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    try:
        reply = fcntl.ioctl(descriptor, _VIDIOC_QUERYCAP, bytes(_V4L2_CAPABILITY.size))
    finally:
        os.close(descriptor)
    driver, card, *_, capabilities = _V4L2_CAPABILITY.unpack(reply)
    driver, card = (text.partition(b"\0")[0].decode(errors="replace") for text in (driver, card))
    return driver, card, capabilities
