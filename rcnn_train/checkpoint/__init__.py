"""Save a network as safetensors, and load one from that or from another framework's checkpoint."""

from rcnn_train.checkpoint.store import load_faster_rcnn, load_network, save_checkpoint

__all__ = ["load_faster_rcnn", "load_network", "save_checkpoint"]
