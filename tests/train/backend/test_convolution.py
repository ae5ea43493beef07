"""Each implementation of a fused convolution, against PyTorch's layers in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from rcnn_train.backend.cuda import convolution, hopper
from rcnn_train.backend.cuda.convolution import Toolkit, build_convolution
from rcnn_train.backend.cuda.hopper_check import load_checked_kernels
from rcnn_train.backend.cuda.layers import Geometry, LayerKernels, Queue
from rcnn_train.backend.cuda.lowering import Convolution, Operand
from rcnn_train.backend.cuda.session import use_strict_fp32

DTYPES = [torch.float32, torch.float16]


def make_operand(name, inputs, outputs, kernel=1, stride=1, dilation=1, groups=1):
    weight = torch.randn(outputs, inputs // groups, kernel, kernel) / (kernel * (inputs / groups) ** 0.5)
    geometry = Geometry((kernel,) * 2, (stride,) * 2, (kernel // 2 * dilation,) * 4, (dilation,) * 2, groups)
    return Operand(name, weight.half().float().numpy(), geometry)


def make_layer(*operands, **options):
    bias = torch.randn(len(operands[0].weight)).half().float().numpy()
    return Convolution(list(operands), bias, "output", "stage", **options)


def compute_expected(layer, inputs):
    total = torch.from_numpy(layer.bias).double()[:, None, None]
    for (_, weight, geometry), features in zip(layer.operands, inputs, strict=False):
        options = geometry.stride, geometry.padding[:2], geometry.dilation, geometry.groups
        weight = torch.from_numpy(weight).double()
        total = total + functional.conv2d(
            features[:, : weight.shape[1] * geometry.groups], weight, None, *options
        )
    if layer.residual:
        total = total + functional.interpolate(inputs[-1], scale_factor=1 + layer.enlarges_residual)
    total = getattr(functional, layer.activation)(total) if layer.activation else total
    if layer.excitation:
        hidden = compute_expected(layer.excitation[0], [total.mean((2, 3), keepdim=True)])
        total = total * compute_expected(layer.excitation[1], [hidden])
    return functional.max_pool2d(total, 3, 2, 1) if layer.is_pooled else total


class Case:
    def __init__(self, session, layer, shapes, dtype, kind):
        def upload(array):
            return torch.from_numpy(array).to(session.device, dtype)

        inputs = [torch.randn(shape).half() for shape in shapes]
        if layer.inputs == ["images"]:
            inputs[0][:, 3] = 0
        self.expected = compute_expected(layer, [features.double() for features in inputs])
        self.inputs = [features.to(session.device, dtype) for features in inputs]
        hopper_kernels = hopper.HopperKernels() if kind is convolution.HopperConvolution else None
        self.function = build_convolution(layer, Toolkit(LayerKernels(), hopper_kernels, upload), 4)
        assert type(self.function) is kind
        self.queue = Queue(session.stream)

    def check(self, method=None):
        with use_strict_fp32():
            actual = self.function(self.inputs, method, self.queue).cpu()
        tolerance = 3e-3 if actual.dtype == torch.float16 else 2e-5
        torch.testing.assert_close(actual.double(), self.expected, atol=tolerance, rtol=tolerance)
        return actual

    def list_methods(self):
        with use_strict_fp32():
            return self.function.list_methods(self.inputs, self.queue)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


DENSE_LAYERS = {
    "pointwise": lambda: (make_layer(make_operand("x", 72, 24), activation="relu"), [(2, 72, 9, 11)]),
    "strided": lambda: (
        make_layer(make_operand("x", 16, 72, 3, 2), activation="hardswish"),
        [(2, 16, 13, 14)],
    ),
    "dilated with a residual": lambda: (
        make_layer(make_operand("x", 8, 16, 3, dilation=2), residual="y", activation="relu"),
        [(3, 8, 5, 7), (3, 16, 5, 7)],
    ),
    "lateral": lambda: (
        make_layer(make_operand("x", 40, 48), residual="y", enlarges_residual=True),
        [(2, 40, 6, 10), (2, 48, 3, 5)],
    ),
    "projection shortcut": lambda: (
        make_layer(make_operand("x", 16, 32), make_operand("y", 72, 32, stride=2), activation="relu"),
        [(2, 16, 6, 7), (2, 72, 12, 14)],
    ),
    "broadcast residual": lambda: (
        make_layer(make_operand("x", 8, 8), residual="y"),
        [(2, 8, 4, 6), (2, 8, 1, 1)],
    ),
}


@pytest.mark.parametrize("name", DENSE_LAYERS)
def test_every_library_method_gives_the_same_answer(session, name):
    layer, shapes = DENSE_LAYERS[name]()
    case = Case(session, layer, shapes, torch.float32, convolution.LibraryConvolution)
    methods = case.list_methods()
    assert ("cublas" in methods, "cudnn" in methods) == (name == "pointwise", layer.activation == "relu")
    for method in (None, *methods):
        case.check(method)


@pytest.mark.parametrize("fault", [torch.zeros_like, lambda values: values * torch.nan, torch.Tensor.item])
def test_a_cudnn_fusion_that_is_wrong_or_fails_is_not_offered(session, monkeypatch, fault):
    case = Case(session, *DENSE_LAYERS["pointwise"](), torch.float32, convolution.LibraryConvolution)
    fused = torch.cudnn_convolution_relu
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *arguments: fault(fused(*arguments)))
    assert case.list_methods() == ["cublas", "epilogue"]


@pytest.mark.hopper
@pytest.mark.parametrize("name", DENSE_LAYERS)
def test_the_hopper_kernel(session, name):
    case = Case(session, *DENSE_LAYERS[name](), torch.float16, convolution.HopperConvolution)
    assert "epilogue" in case.list_methods()
    for method in (None, "epilogue"):
        case.check(method)


@pytest.mark.hopper
def test_a_hopper_kernel_that_is_wrong_is_not_used(session, monkeypatch, capsys):
    assert load_checked_kernels(session) and not capsys.readouterr().err
    pack_weights = hopper.pack_weights
    monkeypatch.setattr(hopper, "pack_weights", lambda weights: pack_weights([one.mT for one in weights]))
    assert load_checked_kernels(session) is None
    assert "failed its check: its result with tiles of 128x64/1 is wrong" in capsys.readouterr().err


@pytest.mark.hopper
@pytest.mark.parametrize("residual", [None, "y"])
def test_every_hopper_tiling_gives_the_same_bits(session, monkeypatch, residual):
    monkeypatch.setattr(convolution, "MAX_TIMED_TILINGS", len(hopper.TILINGS))
    # There are more tiles than resident blocks, and a tile ends inside the last rows and the last channels.
    height = 21 if session.device.type == "cpu" else 2101
    layer = make_layer(make_operand("x", 136, 136), residual=residual, activation="relu")
    shapes = [(1, 136, height, 25)] * len(layer.inputs)
    case = Case(session, layer, shapes, torch.float16, convolution.HopperConvolution)
    methods, expected = [name for name in case.list_methods() if name in hopper.TILINGS], case.check()
    assert {hopper.TILINGS[method].is_persistent for method in methods} == {False, True}
    for method in methods:
        assert torch.equal(case.function(case.inputs, method, case.queue).cpu(), expected), method


@pytest.mark.parametrize(
    ("kernel", "channels", "activation", "is_pooled"),
    [(7, 64, "relu", True), (3, 16, "hardswish", False), (5, 24, None, False)],
)
def test_the_stem(session, kernel, channels, activation, is_pooled):
    layer = make_layer(
        make_operand("images", 3, channels, kernel, 2), activation=activation, is_pooled=is_pooled
    )
    Case(session, layer, [(2, 4, 64, 32)], torch.float16, convolution.StemConvolution).check()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "hidden"),
    [(16, 3, 1, 0), (72, 5, 2, 24), (24, 3, 2, 8), (136, 5, 1, 40)],
)
def test_depthwise_layers(session, monkeypatch, dtype, channels, kernel, stride, hidden):
    monkeypatch.setattr(
        "rcnn_train.backend.cuda.layers.DEPTHWISE_BLOCKS", 10
    )  # A block then takes several turns.
    layer = make_layer(
        make_operand("x", channels, channels, kernel, stride, groups=channels), activation="hardswish"
    )
    if hidden:
        squeeze = make_layer(make_operand("mean", channels, hidden), activation="relu")
        layer.excitation = (
            squeeze,
            make_layer(make_operand("hidden", hidden, channels), activation="hardsigmoid"),
        )
    Case(session, layer, [(2, channels, 13, 18)], dtype, convolution.DepthwiseConvolution).check()


@pytest.mark.hopper
@pytest.mark.parametrize("kind", ["stem", "depthwise", "hopper"])
def test_an_overflow_passes_through_relu(session, kind):
    operand, shape, implementation = {
        "stem": (make_operand("images", 3, 8, 7, 2), (1, 4, 32, 32), convolution.StemConvolution),
        "depthwise": (make_operand("x", 8, 8, 3, groups=8), (1, 8, 6, 6), convolution.DepthwiseConvolution),
        "hopper": (make_operand("x", 8, 8, 3), (1, 8, 6, 6), convolution.HopperConvolution),
    }[kind]
    layer = make_layer(operand, activation="relu", is_pooled=kind == "stem")
    case = Case(session, layer, [shape], torch.float16, implementation)
    case.inputs[0][0, 0, 2:4, 2:4] = torch.tensor([[np.inf, -np.inf], [-np.inf, np.inf]])
    assert not case.function(case.inputs, None, case.queue).isfinite().all()
