"""The plugins against the real bindings of whichever TensorRT is installed. None of this needs a GPU."""

import ctypes
import inspect
import math
from dataclasses import replace
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pytest

from rcnn_runtime.backends.tensorrt import plugins
from rcnn_runtime.backends.tensorrt.fields import select_field_reader
from rcnn_runtime.backends.tensorrt.library import DISPLAY_NAMES, Library
from rcnn_runtime.backends.tensorrt.operations import (
    DeviceTensor,
    PluginCall,
    Role,
    create_operations,
    get_static_shapes,
)
from rcnn_runtime.models.config import ModelConfig, Size
from rcnn_runtime.models.metadata import Metadata
from tests.support.emulator.device import device  # noqa: F401

CONFIG = ModelConfig(
    class_names=("a", "b"), class_ids=(1, 2), rpn_nms_thresh=0.65, roi_aligned=True, roi_pooling="max"
)
SPECS = (CONFIG.propose, CONFIG.roi_align, CONFIG.detect)


@pytest.fixture(params=DISPLAY_NAMES)
def api(request, monkeypatch):
    construct = plugins._Plugin.__init__

    def construct_and_retain(plugin, *arguments):
        # TensorRT takes a reference to each plugin it is handed. 10.3 crashes if Python frees one instead.
        construct(plugin, *arguments)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(plugin))

    monkeypatch.setattr(plugins._Plugin, "__init__", construct_and_retain)
    return pytest.importorskip(request.param)


def make_plugin(api, index, integer_type=np.int32):
    """A plugin, made as the ONNX parser makes it."""
    types = {"float32": "FLOAT32", "int32": "INT32", "int64": "INT64"}
    arrays = {
        name: array.astype(integer_type) if array.dtype.kind == "i" else array
        for name, array in plugins.spec_to_arrays(SPECS[index]).items()
    }
    fields = [
        api.PluginField(name, array, getattr(api.PluginFieldType, types[array.dtype.name]))
        for name, array in arrays.items()
    ]
    creator = plugins.make_creators(api, loads_kernels=False)[index]
    assert [field.name for field in creator.field_names] == list(arrays)
    return creator, creator.create_plugin("node", api.PluginFieldCollection(fields), api.TensorRTPhase.BUILD)


@pytest.mark.parametrize("integer_type", [np.int32, np.int64])
@pytest.mark.parametrize("index", range(3))
def test_fields_come_back_from_their_serialized_form(api, index, integer_type):
    creator, plugin = make_plugin(api, index, integer_type)
    clone = plugin.attach_to_context(None)
    restored = creator.create_plugin("", clone.get_fields_to_serialize(), api.TensorRTPhase.RUNTIME)
    assert restored.plugin_name == type(SPECS[index]).__name__
    for name, value in vars(SPECS[index]).items():
        actual = getattr(restored.operation.spec, name)
        assert actual == pytest.approx(value, rel=1e-7) and isinstance(actual, tuple) == isinstance(
            value, tuple
        )


def test_a_field_that_an_earlier_engine_lacks_has_its_default():
    arrays = plugins.spec_to_arrays(SPECS[1])
    fields = [SimpleNamespace(name=name, data=data) for name, data in arrays.items() if name != "maximum"]
    assert plugins.spec_from_fields(type(SPECS[1]), fields, attrgetter("data")) == replace(
        SPECS[1], maximum=0
    )


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64"])
def test_fields_are_read_correctly_from_bindings_that_repeat_the_first_element(api, monkeypatch, dtype):
    """TensorRT 10.3 to 10.15 do so under NumPy 2."""
    monkeypatch.setattr(api.PluginField, "data", property(lambda field: np.ones(field.size)))
    expected = np.array([1, -7, 300], dtype)
    field = api.PluginField("values", expected, getattr(api.PluginFieldType, dtype.upper()))
    collection = api.PluginFieldCollection([field])
    np.testing.assert_array_equal(select_field_reader(api)(collection[0]), expected, strict=True)
    assert make_plugin(api, 1)[1].operation.spec == SPECS[1]


@pytest.mark.parametrize(("layer_type", "last"), [("FLOAT", "HWC"), ("HALF", "HWC8")])
def test_boxes_are_float32_and_feature_maps_are_channels_last_in_either_precision(api, layer_type, last):
    def describe_tensor(kind, layout):
        description = api.PluginTensorDesc()
        description.type, description.format = kind, layout
        return SimpleNamespace(desc=description)

    def get_accepted_formats(index, tensors, inputs):
        plugin, formats = make_plugin(api, index)[1], []
        descriptions = [describe_tensor(getattr(api.DataType, layer_type), api.TensorFormat.LINEAR)] * tensors
        for position in range(tensors):
            formats.append(set())
            for kind in ("FLOAT", "HALF", "INT32", "INT8", "BF16"):
                for name, layout in api.TensorFormat.__members__.items():
                    combination = [
                        *descriptions[:position],
                        describe_tensor(getattr(api.DataType, kind), layout),
                        *descriptions[position + 1 :],
                    ]
                    if plugin.supports_format_combination(position, combination, inputs):
                        formats[-1].add(f"{kind} {name}")
        return formats

    boxes, integers, rows, feature_maps = (
        {"FLOAT LINEAR"},
        {"INT32 LINEAR"},
        {f"{layer_type} LINEAR"},
        {f"{layer_type} {last}"},
    )
    # The first map, or the logits, may be of either precision; the rest follow.
    any_map, any_rows = {"FLOAT HWC", "HALF HWC8"}, {"FLOAT LINEAR", "HALF LINEAR"}
    assert get_accepted_formats(0, 5, 3) == [boxes, any_map, feature_maps, boxes, integers]
    assert get_accepted_formats(1, 5, 4) == [boxes, integers, any_map, feature_maps, feature_maps | rows]
    assert get_accepted_formats(2, 9, 5) == [
        boxes,
        boxes,
        integers,
        any_rows,
        rows,
        boxes,
        boxes,
        integers,
        integers,
    ]


def test_every_callback_is_one_that_tensorrt_knows_with_as_many_arguments(api):
    plugin = make_plugin(api, 0)[1]
    callbacks = {name: f for name, f in vars(plugins._Plugin).items() if callable(f) and name[0] != "_"}
    assert len(callbacks) == 12
    for name, function in callbacks.items():
        declared = next(getattr(base, name) for base in plugin.bases if hasattr(base, name))
        signature = declared.__doc__.splitlines()[0]
        assert signature.count(": ") == len(inspect.signature(function).parameters), signature


def test_the_fake_has_nothing_that_tensorrt_lacks(api):
    """Every call that the product makes to the fake therefore exists in TensorRT."""
    fake_tensorrt = import_module("tests.runtime.backends.tensorrt.fake.tensorrt")
    kinds = {
        n: kind
        for n, kind in vars(fake_tensorrt).items()
        if getattr(kind, "__module__", "") == fake_tensorrt.__name__
    }
    public = {name: kind for name, kind in kinds.items() if name[0] != "_"}
    assert len(public) > 20
    for name, kind in public.items():
        members = getattr(kind, "__members__", None) or getattr(kind, "_fields", None) or vars(kind)
        for member in (member for member in members if member[0] != "_"):
            assert hasattr(getattr(api, name), member), f"{name}.{member}"


def test_tensorrts_first_error_is_quoted(api):
    library = Library(api.__name__, api)
    for severity, message in (
        ("WARNING", "slow"),
        ("ERROR", "the\n cause"),
        ("INTERNAL_ERROR", "its sequel"),
    ):
        api.ILogger.log(library.logger, getattr(api.ILogger.Severity, severity), message)
    with pytest.raises(Exception, match=r"could not go: the cause$"):
        library.check_result(None, "go")


@pytest.mark.parametrize("pooling", ["align", "max"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_kernels_stay_in_bounds_on_the_noise_that_tensorrt_times_them_with(device, precision, pooling):  # noqa: F811
    small = {"min_size": 64, "max_size": 64, "pyramid_channels": 8, "rpn_post_nms_top_n_test": 20}
    config = CONFIG.with_changes(small | {"roi_pooling": pooling})
    metadata = Metadata(config=config, precision=precision, frame_size=Size(64, 64))
    shapes, random = get_static_shapes(metadata, 2), np.random.default_rng(0)
    layer_type = np.dtype(f"float{precision[2:]}")
    proposed = ["proposals", "proposal_count"]
    inputs = (
        ["sizes", *(f"rpn{level}" for level in range(5))],
        [*proposed, *(f"features{level}" for level in range(4))],
        ["sizes", *proposed, "logits", "deltas"],
    )
    for operation, names in zip(create_operations(metadata), inputs, strict=True):
        input_shapes = [shapes[name] for name in names]
        tensors = []
        all_shapes = [*input_shapes, *operation.get_output_shapes(input_shapes, lambda a, b: a * b)]
        for shape, role in zip(all_shapes, operation.get_roles(len(names)), strict=True):
            dtype = {Role.FLOAT: np.dtype("float32"), Role.INTEGER: np.dtype("int32")}.get(role, layer_type)
            tensor = DeviceTensor(0, tuple(shape), dtype, role is Role.FEATURE_MAP)
            noise = random.integers(0, 256, tensor.nbytes, np.uint8)
            if role is Role.INTEGER:
                noise = np.array([2**31 - 1, -5] * (math.prod(shape) // 2), np.int32)
            tensors.append(tensor._replace(pointer=device.upload(noise)))
        workspace = device.allocate_poisoned(operation.get_workspace_bytes(input_shapes) or 1)
        operation.kernels.load()
        operation.launch_kernels(
            PluginCall(tensors[: len(names)], tensors[len(names) :], workspace, device.stream)
        )
        last = device.download(tensors[-1].pointer)
        if operation.output_roles[-1] is Role.INTEGER:
            assert 0 <= last.min() <= last.max() <= tensors[len(names)].shape[1]
