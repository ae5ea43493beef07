"""The architectures that classify selective search's regions: R-CNN, SPP-net and Fast R-CNN."""
