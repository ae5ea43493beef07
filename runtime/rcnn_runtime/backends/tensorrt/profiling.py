"""Times the stages of an engine. TensorRT fuses and renames its layers, so the plugins divide them."""

import numpy as np

from rcnn_runtime import timing
from rcnn_runtime.backends.tensorrt import operations
from rcnn_runtime.backends.tensorrt.runner import Runner
from rcnn_runtime.cuda import driver

METHOD = "a clock at each plugin, waiting for the GPU, so with launch gaps that the CUDA graph hides"
_STAGES = {
    operations.Propose: (timing.PREPROCESS_TO_RPN, timing.PROPOSE),
    operations.PyramidRoIAlign: (timing.POOL, timing.POOL),
    operations.Detect: (timing.HEAD, timing.DETECT),
}
"""For each plugin, the stage that ends when it starts, and its own."""


def time_stages(runner: Runner, frames: list[np.ndarray]) -> timing.StageTimes:
    """Run the batch `frames` without the CUDA graph, and return each stage's milliseconds."""
    stopwatch = timing.Stopwatch()

    def launch_and_time(operation: operations.Operation, call: operations.PluginCall) -> None:
        previous_stage, stage = _STAGES[type(operation)]
        driver.call("cuStreamSynchronize", call.stream)  # It may be one of TensorRT's own streams.
        stopwatch.record_lap(previous_stage)
        operation.launch_kernels(call)
        driver.call("cuStreamSynchronize", call.stream)
        stopwatch.record_lap(stage)

    def enqueue_engines() -> None:
        runner.pipeline.synchronize()
        stopwatch.time_call(runner.enqueue_engines)

    token = operations.interceptor.set(launch_and_time)
    try:
        runner.submit(frames, enqueue=enqueue_engines)()
    finally:
        operations.interceptor.reset(token)
    return stopwatch.milliseconds
