"""The model as an ONNX graph. Nothing here needs torch, so a Jetson can build its own engine."""
