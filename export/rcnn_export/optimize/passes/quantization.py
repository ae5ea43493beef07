"""Post-training int8 quantization, as symmetric QuantizeLinear and DequantizeLinear (QDQ) pairs.

Activations have one scale per tensor and weights one per output channel, which TensorRT also accepts.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import helper

from rcnn_export.optimize.cached_runner import CachedGraphRunner, compute_cache_keys
from rcnn_export.optimize.graph import Graph
from rcnn_export.optimize.passes.calibration import flatten_to_rows
from rcnn_runtime.graph.int8_weights import is_depthwise_shape

CELLS_PER_VALUE = 192
"""The number of cells sampled from each value of each image, or fewer for over 1,024 channels."""
MAX_NOISE = 0.01
"""A layer stays in float if quantization would add more than this fraction to its output's variance."""
MIN_CHANNELS = 16
VALUES_PER_RUN = 8
"""The number of values measured in one run. All of ResNet-50's take a gigabyte for one image."""


class InputStats(NamedTuple):
    """The int8 scale of a layer's input, and that input's (C,) statistics by channel."""

    scale: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    squared_error: np.ndarray
    """The mean squared error from rounding and clipping at `scale`."""
    is_spatial: bool
    """False for the 1×1 input of a squeeze-and-excitation layer."""


def _round_up_to_fp16(scale: np.ndarray) -> np.ndarray:
    """Return the next normal float16 value, so that converting the model to fp16 changes no scale."""
    limits = np.finfo(np.float16)
    half = np.clip(scale, limits.tiny, limits.max / 2).astype(np.float16)
    return np.where(half < scale, np.nextafter(half, limits.max), half).astype(np.float32)


def _calibrate_input(rows: np.ndarray, peak: float, is_spatial: bool) -> InputStats:
    """Choose the scale with the lowest squared error on (R, C) `rows`.

    It clips at no less than half of `peak`, because objects cause the largest activations.
    """
    scales = [_round_up_to_fp16(np.array(peak * fraction / 127)) for fraction in (1, 0.8, 0.64, 0.5)]
    errors = [np.square((rows / scale).round().clip(-128, 127) * scale - rows).mean(0) for scale in scales]
    best = np.argmin([error.sum() for error in errors])
    return InputStats(scales[best], rows.mean(0), rows.var(0), errors[best], is_spatial)


def _quantize_weights(weights: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return int8 `weights`, their (O,) scales, and the (O, I, kernel positions) rounding errors."""
    flat = weights.reshape(*weights.shape[:2], -1)
    max_integer = 127 if is_depthwise_shape(weights.shape) else 2 ** (bits - 1) - 1
    scales = _round_up_to_fp16(np.abs(flat).max((1, 2)) / max_integer)
    integers = (flat / scales[:, None, None]).round()
    return integers.reshape(weights.shape).astype(np.int8), scales, flat - integers * scales[:, None, None]


def _estimate_noise(weights: np.ndarray, inputs: InputStats, bits: int) -> float:
    """Return the variance that quantization adds to a layer's output, relative to the output's variance."""
    axes = (1 if is_depthwise_shape(weights.shape) else 0, 2)
    channel_gains = np.square(weights.reshape(*weights.shape[:2], -1)).sum(axes)
    weight_errors = np.square(_quantize_weights(weights, bits)[2]).sum(axes)
    noise = channel_gains @ inputs.squared_error + weight_errors @ inputs.variance
    return noise / max(channel_gains @ inputs.variance, 1e-20)


class Int8Calibrator:
    """Selects layers to quantize, from the frames of `runner`. Values that graphs share are measured once."""

    def __init__(self, runner: CachedGraphRunner) -> None:
        self._runner = runner
        self._cache: dict[bytes, InputStats] = {}

    def select_layers(
        self, graph: Graph, layers: Sequence[str], fraction: float, weight_bits: int = 7
    ) -> dict[str, InputStats]:
        """Return the least sensitive `fraction` of the eligible `layers`, with their inputs' statistics."""
        if not fraction:
            return {}
        input_names = [graph.get_node(name).input[0] for name in layers]
        statistics = dict(zip(layers, self._get_statistics(graph, input_names), strict=True))
        noise = {}
        for name, inputs in statistics.items():
            weights = graph.get_parameters(name)[0]
            if inputs.is_spatial and len(inputs.mean) >= MIN_CHANNELS:
                noise[name] = _estimate_noise(weights, inputs, weight_bits)
        eligible = sorted((name for name in noise if noise[name] <= MAX_NOISE), key=noise.__getitem__)
        return {name: statistics[name] for name in eligible[: math.ceil(fraction * len(eligible))]}

    def _get_statistics(self, graph: Graph, names: Sequence[str]) -> list[InputStats]:
        keys = compute_cache_keys(graph, {})
        missing = [name for name in dict.fromkeys(names) if keys[name] not in self._cache]
        for start in range(0, len(missing), VALUES_PER_RUN):
            measured = self._measure_values(graph, missing[start : start + VALUES_PER_RUN])
            self._cache.update((keys[name], statistics) for name, statistics in measured.items())
        return [self._cache[keys[name]] for name in names]

    def _measure_values(self, graph: Graph, names: Sequence[str]) -> dict[str, InputStats]:
        samples: dict[str, list[np.ndarray]] = {name: [] for name in names}
        peaks, is_spatial, random = dict.fromkeys(names, 0.0), {}, np.random.default_rng(0)
        for values in self._runner.run_graph(graph, names):
            for name, array in values.items():
                rows = flatten_to_rows(array)
                row_count = CELLS_PER_VALUE * 1024 // max(rows.shape[1], 1024)
                samples[name].append(rows[random.permutation(len(rows))[:row_count]])
                peaks[name] = max(peaks[name], float(np.abs(array).max(initial=0)))
                is_spatial[name] = array.shape[2:] != (1, 1)
        # A row of zeros keeps the sample from being empty.
        padded = {name: np.pad(np.concatenate(parts), ((0, 1), (0, 0))) for name, parts in samples.items()}
        return {name: _calibrate_input(padded[name], peaks[name], is_spatial[name]) for name in names}


def quantize_layers(graph: Graph, layers: dict[str, InputStats], weight_bits: int) -> None:
    """Quantize the weights and inputs of `layers`, a result of `Int8Calibrator.select_layers`, in place.

    Depthwise weights get 8 bits, and the others `weight_bits`.
    """
    for name, inputs in layers.items():
        node, (weights, bias) = graph.get_node(name), graph.get_parameters(name)
        integers, scales, errors = _quantize_weights(weights, weight_bits)
        # Bias correction: rounding the weights shifts the output's mean.
        shift = (
            errors.sum((1, 2)) * inputs.mean
            if is_depthwise_shape(weights.shape)
            else errors.sum(2) @ inputs.mean
        )
        graph.set_parameters(name, weights, bias + shift)
        weights_name = node.input[1]
        del graph.weights[weights_name]
        arrays = {"steps": integers, "step": scales, "zero": np.zeros(len(scales), np.int8)}
        stored_names = [graph.add_weight(f"{name}/{suffix}", array) for suffix, array in arrays.items()]
        dequantize = helper.make_node("DequantizeLinear", stored_names, [weights_name], weights_name, axis=0)
        graph.insert_before(node, dequantize)
        node.input[0] = _insert_qdq_pair(graph, node.input[0], inputs.scale)
        graph.metadata = graph.metadata.model_copy(update={"quantized": True})


def _insert_qdq_pair(graph: Graph, name: str, scale: np.ndarray) -> str:
    """Quantize the value `name`, once for all its consumers, and return the name of the dequantized value."""
    quantized, restored = f"{name}/int8", f"{name}/rounded"
    if f"{quantized}/step" not in graph.weights:
        arrays = {"step": scale, "zero": np.zeros((), np.int8)}
        stored_names = [graph.add_weight(f"{quantized}/{suffix}", array) for suffix, array in arrays.items()]
        quantize = helper.make_node("QuantizeLinear", [name, *stored_names], [quantized], quantized)
        dequantize = helper.make_node("DequantizeLinear", [quantized, *stored_names], [restored], restored)
        consumers = graph.get_consumers(name)
        graph.insert_before(consumers[0], quantize, dequantize)
        # With an int8 shortcut as well, a ResNet block never has to write its output in float.
        for consumer in consumers:
            if consumer.op_type == "Add" and graph.get_node(name).op_type == "Relu":
                consumer.input[list(consumer.input).index(name)] = restored
    return restored
