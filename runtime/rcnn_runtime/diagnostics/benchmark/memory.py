"""Measures this process's peak memory."""

import ctypes
import re
import sys
from pathlib import Path


def get_peak_rss() -> int:
    """Return the peak resident set size of this process, in bytes."""
    if sys.platform == "linux":
        # Linux's ru_maxrss starts at the parent's peak, even after exec.
        status = Path("/proc/self/status").read_text("ascii", "replace")
        if peak := re.search(r"^VmHWM:\s*(\d+) kB", status, re.MULTILINE):
            return int(peak[1]) << 10
    if sys.platform == "win32":
        # PROCESS_MEMORY_COUNTERS: two 32-bit fields, then eight sizes, of which the first is the peak.
        counters = (ctypes.c_uint64 * 9)(72)
        if not ctypes.windll.kernel32.K32GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, 72):
            raise ctypes.WinError()
        return counters[1]
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << (0 if sys.platform == "darwin" else 10)
