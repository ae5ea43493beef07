import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
KERNEL_TESTS = [f"tests/runtime/cuda/test_{name}.py" for name in ("propose", "roi_align", "detect", "frames")]
KERNEL_TESTS.append("tests/train/backend/test_layers.py")


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_every_kernel_is_clean(tool):
    # Libraries probe the driver with calls that are meant to fail; this project's own calls are all checked.
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9", "--report-api-errors=no"]
    command += [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", *KERNEL_TESTS]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    summary = "0 hazards displayed" if tool == "racecheck" else "0 errors"
    assert process.returncode == 0 and f"SUMMARY: {summary}" in process.stdout, (
        process.stdout + process.stderr
    )[-6000:]
    assert " passed" in process.stdout and " skipped" not in process.stdout
