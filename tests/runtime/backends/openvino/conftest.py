from importlib.util import find_spec

import pytest

from rcnn_runtime.backends.openvino.compiler import import_openvino


@pytest.fixture(scope="session")
def on_openvino():
    """Compiles a stage into a function from named inputs to named outputs."""
    if not find_spec("openvino"):
        pytest.skip("needs OpenVINO, which is installed on x86-64")
    core = import_openvino().Core()

    def load(model):
        compiled = core.compile_model(
            core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
        )

        def run(values):
            results = compiled([values[given.name] for given in model.graph.input])
            return {output.name: results[number] for number, output in enumerate(model.graph.output)}

        return run

    return load
