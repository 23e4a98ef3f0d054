"""The GPU backend: Triton kernels and CUDA graphs. torch gives ROCm the same interface, so it serves both."""
