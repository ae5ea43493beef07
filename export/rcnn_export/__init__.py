"""ONNX export, engine building and parity checks. Importing the package does not import torch."""
