"""Export of a checkpoint to ONNX."""
