"""The PyTorch definitions of the networks. `builder.build_network` builds any architecture."""

from rcnn_train.model.faster_rcnn import FasterRCNN, Operators
from rcnn_train.model.network import Network

__all__ = ["FasterRCNN", "Network", "Operators"]
