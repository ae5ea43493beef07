"""`TrainingOperators` on the CUDA kernels, and the choice between them and the references."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rcnn_runtime.cuda.launch import FeatureMap
from rcnn_runtime.cuda.propose import ProposeKernels
from rcnn_runtime.errors import BackendError
from rcnn_runtime.log import log
from rcnn_runtime.models.operators import MAX_CANDIDATES, MAX_PROPOSALS, Propose, PyramidRoIAlign
from rcnn_train.model import FasterRCNN
from rcnn_train.training.distributed import DTYPES, DistributedContext
from rcnn_train.training.gpu.epilogue import EPILOGUE_KERNELS, to_channels_last
from rcnn_train.training.gpu.fusion import fuse_network
from rcnn_train.training.gpu.launch import use_device
from rcnn_train.training.gpu.matching import MATCHING_KERNELS, launch_matching
from rcnn_train.training.gpu.max_pool import MAX_POOL_KERNELS
from rcnn_train.training.gpu.pooling import POOLING_KERNELS, KernelFeatureTable
from rcnn_train.training.matching import SamplingConfig
from rcnn_train.training.operators import REFERENCE_OPERATORS, Layers, TrainingOperators
from rcnn_train.training.pooling import FlatFeatureTable

KERNEL_FILES = (EPILOGUE_KERNELS, MATCHING_KERNELS, MAX_POOL_KERNELS, POOLING_KERNELS)


class KernelOperators(TrainingOperators):
    """Layers compute in `dtype`. An operator that is beyond its kernel's limits runs as the reference."""

    supports_static_rpn = True
    match_boxes = staticmethod(launch_matching)

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def prepare_layers(self, network: FasterRCNN) -> Layers:
        """Return fused layers that share the parameters of `network`."""
        return fuse_network(network, self._dtype)

    def supports_static_head(self, propose: Propose, pooling: PyramidRoIAlign, rois: SamplingConfig) -> bool:
        """Return whether the kernels cover these proposal limits, this pooling and this many samples."""
        return _fits_kernels(propose) and not pooling.maximum and rois.samples <= MAX_PROPOSALS

    def propose_boxes(self, spec: Propose, sizes: Tensor, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Run the Propose kernels, unless gradients are needed or `spec` exceeds their limits."""
        if torch.is_grad_enabled() or not _fits_kernels(spec):
            return super().propose_boxes(spec, sizes, outputs)
        # The outputs are small, so one float32 kernel serves every precision.
        outputs = [to_channels_last(level.float()) for level in outputs]
        kernels, image_count = ProposeKernels(spec, "fp32"), len(outputs[0])
        grids = [(level.shape[2], level.shape[3]) for level in outputs]
        feature_maps = [FeatureMap(x.data_ptr(), x.shape[2], x.shape[3], x.shape[1]) for x in outputs]
        workspace_bytes = kernels.get_workspace_bytes(batch=image_count, grids=grids)
        workspace = sizes.new_empty(workspace_bytes, dtype=torch.uint8)
        proposals = sizes.new_empty(image_count, spec.proposals, 4)
        counts = sizes.new_empty(image_count, dtype=torch.int32)
        with use_device(sizes.device) as stream:
            kernels.load()
            kernels.launch(
                batch=image_count,
                sizes=sizes.data_ptr(),
                feature_maps=feature_maps,
                proposals=proposals.data_ptr(),
                count=counts.data_ptr(),
                workspace=workspace.data_ptr(),
                stream=stream,
            )
        return proposals, counts

    def make_feature_table(self, features: Sequence[Tensor], *, static: bool) -> FlatFeatureTable:
        """Return a table on the RoIAlign kernels if `static`, and the reference otherwise."""
        return KernelFeatureTable(features) if static else FlatFeatureTable(features)


def select_operators(context: DistributedContext) -> TrainingOperators:
    """Return the kernels on a GPU that can compile them, and the references otherwise."""
    if not context.on_gpu:
        return REFERENCE_OPERATORS
    try:
        with use_device(context.device):
            for kernel_file in KERNEL_FILES:
                kernel_file.load_module()
    except BackendError as error:
        log.warning("Training without the CUDA kernels, which is slower: %s", error)
        return REFERENCE_OPERATORS
    return KernelOperators(DTYPES[context.precision])


def _fits_kernels(spec: Propose) -> bool:
    return spec.candidates <= MAX_CANDIDATES and spec.proposals <= MAX_PROPOSALS
