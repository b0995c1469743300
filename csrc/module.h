// Declarations that all source files of baton._native share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <stdexcept>

namespace py = pybind11;

namespace baton {

template <typename T>
using Array = py::array_t<T, py::array::c_style>;

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

void bind_block_copy(py::module_& module);
void bind_kernels(py::module_& module);
void bind_sampling(py::module_& module);
void bind_sockets(py::module_& module);
void bind_tape(py::module_& module);

}  // namespace baton
