"""The CUDA kernels of a training pass. `operators.select_operators` is the entry point.

No launch synchronises with the host, so a pass can be captured in a CUDA graph.
"""
