"""The PyTorch model, data sets, training and evaluation. Importing the package does not import torch."""
