"""The CUDA kernels and their launch code. Every module here imports without cuda-bindings or a GPU."""
