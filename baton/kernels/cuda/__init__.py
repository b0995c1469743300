"""Triton kernels. Imported only once a CUDA tensor needs one, so Triton is optional."""
