"""One function per tensor operation, with its CPU path; the CUDA paths are in `cuda`."""
