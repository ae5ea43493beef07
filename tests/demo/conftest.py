import shutil

import cv2
import onnx
import pytest

from rcnn_runtime import Detector
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.models.source import Model
from tests.demo.fixtures import LOGIN, ODD_CLASSES, BrowserClient, DemoProcess
from tests.runtime.streams.fixtures import PASSWORD, MjpegServer
from tests.support.browser import launch_chromium
from tests.support.oracle import make_scene

pytest.importorskip("gradio")


@pytest.fixture(scope="session")
def detector(tiny_onnx):
    with Detector(tiny_onnx, score=0.3) as detector:
        yield detector


@pytest.fixture(scope="session")
def camera():
    with MjpegServer(rate=10) as server:
        server.jpegs = [cv2.imencode(".jpg", make_scene(200, 120))[1].tobytes()]
        yield server


@pytest.fixture(scope="session")
def demo(tiny_onnx, camera, tmp_path_factory):
    """Two models and two cameras behind a login, among Gradio settings that would open it up."""
    directory = tmp_path_factory.mktemp("demo")
    shutil.copy(tiny_onnx, directory / "pets.onnx")
    onnx.save(load_graph(Model.find(tiny_onnx, classes=ODD_CLASSES)), directory / "odd.onnx")
    arguments = ["--model=pets.onnx", "--model=odd.onnx", "--score=0.3", "--max-upload=1"]
    arguments += [
        "--camera",
        camera.url("locked", PASSWORD),
        "--camera",
        f"yard={camera.url('locked', 'wr0ng')}",
    ]
    unsafe_environment = {"GRADIO_ALLOWED_PATHS": str(directory), "GRADIO_TEMP_DIR": str(directory)}
    # As on a machine with a lone ffmpeg, where Gradio would look for ffprobe too.
    (directory / "ffmpeg").touch(0o755)
    unsafe_environment["PATH"] = str(directory)
    with DemoProcess(directory, *arguments, login=LOGIN, environment=unsafe_environment) as demo:
        yield demo


@pytest.fixture(scope="module")  # Playwright keeps an event loop running in this thread.
def browser(tmp_path_factory):
    webcam = tmp_path_factory.mktemp("webcam") / "webcam.mjpeg"
    webcam.write_bytes(cv2.imencode(".jpg", make_scene(320, 240))[1].tobytes())
    flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    flags += [f"--use-file-for-fake-video-capture={webcam}"]
    with launch_chromium(*flags) as browser:
        yield browser


@pytest.fixture
def client(browser, demo):
    with BrowserClient(browser, demo) as client:
        yield client
