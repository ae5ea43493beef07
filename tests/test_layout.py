"""What the base install loads at run time. The static import rules are import-linter's, in pyproject.toml."""

import subprocess
import sys

from rcnn_runtime.system.installation import format_install_hint

# A None in sys.modules makes the import fail, as in an install without the extras.
EXTRAS = ["torch", "torchvision", "onnxscript", "onnx_ir", "timm"]
WITHOUT_EXTRAS = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}))\n"


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def run_without_extras(*arguments):
    return run_python(WITHOUT_EXTRAS + "from rcnn_cli.main import main; main()", *arguments)


def test_data_evaluation_and_engine_building_need_no_torch():
    process = run_python(WITHOUT_EXTRAS + "import rcnn_train.data, rcnn_train.evaluation, rcnn_export.engine")
    assert process.returncode == 0, process.stderr


def test_the_api_is_lazy_and_loads_no_torch():
    process = run_python(
        "import sys, rcnn_edge; print({'numpy', 'pydantic', 'cv2'} & set(sys.modules))\n"
        "from rcnn_edge import *; print({'torch', 'pandas'} & set(sys.modules))"
    )
    assert process.stdout.split() == ["set()", "set()"], process.stderr


def test_the_command_loads_no_heavy_library_before_it_needs_one():
    process = run_python(
        "import sys, rcnn_cli.main; print(*{'numpy', 'pydantic', 'cv2', 'torch'} & set(sys.modules))"
    )
    assert (process.returncode, process.stdout.strip()) == (0, "")


def test_the_base_install_detects_and_names_the_extra_for_a_checkpoint(tiny_onnx, tmp_path):
    from PIL import Image

    image_path, checkpoint = tmp_path / "grey.png", tmp_path / "unseen.pth"
    Image.new("RGB", (64, 48), "grey").save(image_path)
    checkpoint.write_bytes(b"never read")
    assert run_without_extras("detect", image_path, "--model", tiny_onnx).returncode == 0
    for arguments in (
        ("detect", image_path, "--model", checkpoint),
        ("export", checkpoint, "--out", "x.onnx"),
    ):
        process = run_without_extras(*arguments)
        assert process.returncode == 1
        (line,) = process.stderr.splitlines()
        assert line.endswith(format_install_hint("export"))
