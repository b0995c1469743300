"""Builds `baton._native`. Everything else about the package is in pyproject.toml."""

import sys
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

# On Linux the extension asks OpenMP how many threads torch uses. Apple's compiler has no OpenMP.
openmp = ["-fopenmp"] if sys.platform == "linux" else []

ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "baton._native",
            sorted(glob("csrc/*.cpp")),
            depends=sorted(glob("csrc/*.h")),
            cxx_std=17,
            extra_compile_args=["-O3", "-fno-wrapv", "-Wno-psabi", *openmp],
            extra_link_args=openmp,
        )
    ]
)
