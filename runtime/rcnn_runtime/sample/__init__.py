"""The bundled person detector and the clip that it runs on."""

from pathlib import Path

MODEL = Path(__file__).with_name("people.onnx")
CLIP = Path(__file__).with_name("square.mp4")
