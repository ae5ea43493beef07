"""Runs many similar graphs on one set of frames, and reuses the intermediate values that they share."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import helper

from rcnn_export.optimize.graph import HEAD_OUTPUTS, Graph
from rcnn_runtime.backends.onnxruntime.session import open_session
from rcnn_runtime.errors import ModelError, get_first_line
from rcnn_runtime.models.outputs import DETECTION_OUTPUTS

CACHE_BYTES = 512 << 20

Values = dict[str, np.ndarray]
"""One frame's arrays, by value name."""
ValueLists = Mapping[str, Sequence[np.ndarray]]
"""One array for each frame, by value name."""


def compute_cache_keys(graph: Graph, overrides: ValueLists) -> dict[str, bytes]:
    """Return for each value a hash of the nodes, weights and `overrides` it depends on. Names are ignored."""
    keys = {name: _hash_arrays(*arrays) for name, arrays in overrides.items()}
    keys |= {name: _hash_arrays(array) for name, array in graph.weights.items()}
    for node in graph.nodes:
        input_keys = [keys.get(name, name.encode()) for name in node.input]
        attributes = [attribute.SerializeToString() for attribute in node.attribute]
        node_key = hashlib.sha256(repr([node.op_type, attributes, input_keys]).encode()).digest()
        for index, name in enumerate(node.output):
            keys.setdefault(name, node_key + bytes([index]))
    return keys


def _hash_arrays(*arrays: np.ndarray) -> bytes:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(repr((array.shape, array.dtype)).encode())
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.digest()


class CachedGraphRunner:
    """Runs graphs with ONNX Runtime, with an LRU cache of the values between the model's stages.

    Args:
        frames: (H, W, 3) BGR images.
        backbone_outputs: The names of the backbone's feature maps. If empty, no feature map is cached.
        max_bytes: The cache's size limit.
    """

    def __init__(
        self, frames: Sequence[np.ndarray], backbone_outputs: Sequence[str] = (), max_bytes: int = CACHE_BYTES
    ) -> None:
        self.frames, self._backbone_outputs, self._max_bytes = frames, backbone_outputs, max_bytes
        self._cache: dict[bytes, list[np.ndarray]] = {}  # Least recently used first.

    def run_graph(
        self, graph: Graph, output_names: Sequence[str], overrides: ValueLists | None = None
    ) -> Iterator[Values]:
        """Yield the values `output_names` for each frame. `overrides` replace the values that they name."""
        overrides = overrides or {}
        keys = compute_cache_keys(graph, overrides)
        cached = {name: self._cache[key] for name, key in keys.items() if key in self._cache}
        available: ValueLists = {**cached, "frames": [frame[None] for frame in self.frames], **overrides}
        nodes = graph.extract_nodes(available, output_names)
        produced = {name for node in nodes for name in node.output}
        consumed = {name for node in nodes for name in node.input}.union(output_names)
        feeds = {name: arrays for name, arrays in available.items() if name in consumed - produced}

        pinned_keys = self._cache.keys() & map(keys.get, (*self._backbone_outputs, "sizes", *feeds))
        for key in pinned_keys:
            self._cache[key] = self._cache.pop(key)

        cacheable = [name for name in self._list_cacheable(graph) if name in produced]
        pending: dict[str, list[np.ndarray]] = {name: [] for name in cacheable}
        for values in self._run_session(graph, feeds, list({*output_names, *pending} & produced)):
            if not any(pending.values()):
                pending = self._reserve_memory({name: values[name] for name in pending}, pinned_keys)
            for name, arrays in pending.items():
                arrays.append(values[name])
            yield {name: values[name] for name in output_names}
        self._cache.update((keys[name], arrays) for name, arrays in pending.items())

    def _list_cacheable(self, graph: Graph) -> list[str]:
        """Return the names of the values between stages, with those that save most time per byte first."""
        feature_maps = [f"features{level}" for level in range(len(graph.config.roi_align.strides))]
        rpn_maps = [f"rpn{index}" for index in range(len(graph.config.rpn_levels))]
        large_values = [*self._backbone_outputs, *rpn_maps, *feature_maps] if self._backbone_outputs else []
        return ["sizes", "proposals", "proposal_count", *HEAD_OUTPUTS, *DETECTION_OUTPUTS, *large_values]

    def _reserve_memory(self, first_values: Values, pinned_keys: set[bytes]) -> dict[str, list[np.ndarray]]:
        """Return an empty list for each value that fits beside `pinned_keys`, and evict entries to make room.

        A value's size is estimated from `first_values`, the first frame's.
        """
        evictable = {key: sum(array.nbytes for array in arrays) for key, arrays in self._cache.items()}
        reserved_bytes = sum(evictable.pop(key) for key in pinned_keys)
        admitted: dict[str, list[np.ndarray]] = {}
        for name, array in first_values.items():
            value_bytes = array.nbytes * len(self.frames)
            if reserved_bytes + value_bytes <= self._max_bytes:
                admitted[name], reserved_bytes = [], reserved_bytes + value_bytes
            elif name == "features0":  # The coarser feature maps, which follow, save little without it.
                break
        while evictable and reserved_bytes + sum(evictable.values()) > self._max_bytes:
            oldest_key = next(iter(evictable))
            del evictable[oldest_key], self._cache[oldest_key]
        return admitted

    def _run_session(self, graph: Graph, feeds: ValueLists, outputs: list[str]) -> Iterator[Values]:
        """Yield each frame's `feeds` together with the `outputs` computed from them."""
        inputs = []
        for name, (first, *_) in feeds.items():
            element_type = helper.np_dtype_to_tensor_dtype(first.dtype)
            inputs.append(helper.make_tensor_value_info(name, element_type, [None] * first.ndim))
        try:
            session = open_session(graph.to_model(inputs, outputs)) if outputs else None
            for index in range(len(self.frames)):
                values = {name: arrays[index] for name, arrays in feeds.items()}
                if session:
                    feed = {value.name: values[value.name] for value in session.get_inputs()}
                    # Copied, because the session's arrays would keep its whole memory arena alive.
                    values |= zip(outputs, map(np.array, session.run(outputs, feed)), strict=True)
                yield values
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise ModelError(f"the model's graph does not run: {get_first_line(error)}") from error
