"""The instruction sets of this machine's CPU."""

import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def read_cpu_flags() -> frozenset[str]:
    """Return the flags that Linux lists for the CPU. On another system there are none."""
    with suppress(OSError):
        if match := re.search(
            r"^(?:flags|Features)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE
        ):
            return frozenset(match[1].split())
    return frozenset()


def get_safe_weight_bits() -> int:
    """Return the bits that int8 weights may use: x86 without VNNI adds pairs of products in 16 bits."""
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    return 7 if is_x86 and read_cpu_flags().isdisjoint({"avx_vnni", "avx512_vnni"}) else 8
