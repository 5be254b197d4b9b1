"""The CUDA target: generated modules compiled by numba-cuda-mlir, and a device that runs them."""
