"""The tensor operations that layers and the worker call, one function for each.

Each operation has a plain torch reference beside it, named `<operation>_reference`, and may have
faster paths: Triton kernels in `cuda/`, and C++ in `csrc/`. The tests compare those with the
reference. Attention is the exception in form only: its three paths are the back ends in
`attention/`.
"""
