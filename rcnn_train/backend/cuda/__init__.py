"""The torch backend on a GPU: fused layers and the product's kernels, replayed as one CUDA graph."""
