"""Batch norm folding: merge each batch norm into the convolution before it, for inference."""

import copy
import threading
from typing import Any, TypeVar

import torch
from torch import fx, nn

from rcnn_train.model import FasterRCNN, Network
from rcnn_train.model.rpn import SoftmaxPredictor

NetworkType = TypeVar("NetworkType", bound=Network)

TRACING_LOCK = threading.Lock()
"""A trace, the exporter's too, patches `nn.Module` for the whole process, so only one may run at a time."""


class LayerTracer(fx.Tracer):
    """Keeps every kind of convolution and norm, timm's included, as one node."""

    def trace(self, root: Any, concrete_args: Any = None) -> fx.Graph:
        """Trace `root` while holding `TRACING_LOCK`."""
        with TRACING_LOCK:
            self._thread_id = threading.get_ident()
            return super().trace(root, concrete_args)

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """Record a call from the tracing thread, and execute a call from any other."""
        if threading.get_ident() != self._thread_id:  # Another thread is running its own model.
            return forward(*args, **kwargs)
        return super().call_module(module, forward, args, kwargs)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Return whether `module` becomes a single node."""
        return isinstance(module, nn.Conv2d | nn.BatchNorm2d) or super().is_leaf_module(module, name)


def fold_norms(model: NetworkType) -> NetworkType:
    """Return a frozen copy of `model` with its batch norms folded. It computes the same outputs."""
    folded = copy.deepcopy(model).eval().requires_grad_(False)
    modules: list[nn.Module] = [folded.trunk, folded.head.convs]
    if isinstance(folded, FasterRCNN):
        modules += [*folded.pyramid.lateral, *folded.pyramid.output]
        if isinstance(folded.rpn.predict, SoftmaxPredictor):
            folded.rpn.predict = folded.rpn.predict.to_conv()
    for module in modules:
        has_norms = any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules())
        if folded.config.uses_selective_search and not has_norms:
            continue  # A transformer may be R-CNN's backbone, though it cannot be traced.
        # Tracing tells which norms are the only consumer of a convolution; the modules' order does not.
        for node in LayerTracer().trace(module).find_nodes(op="call_module"):
            norm: Any = module.get_submodule(node.target)
            source = node.args[0]
            if not isinstance(norm, nn.BatchNorm2d) or source.op != "call_module" or len(source.users) > 1:
                continue
            conv = module.get_submodule(source.target)
            if type(conv).__name__ in ("Conv2d", "Conv2dSame"):
                _fold_into_conv(conv, norm)
                # timm's norms apply their own activation.
                module.set_submodule(node.target, getattr(norm, "act", nn.Identity()))
    return folded


def _fold_into_conv(conv: Any, norm: Any) -> None:
    scale = norm.weight.double() * torch.rsqrt(norm.running_var.double() + norm.eps)
    bias = ((0 if conv.bias is None else conv.bias) - norm.running_mean) * scale + norm.bias
    conv.weight.copy_(conv.weight * scale[:, None, None, None])
    conv.bias = nn.Parameter(bias.to(conv.weight.dtype), requires_grad=False)
