// Records kernel calls, to replay them on the same memory without Python. CPU graphs use it.
#pragma once

#include <functional>
#include <vector>

#include "module.h"

namespace baton {

struct Tape {
  static inline thread_local Tape* recording = nullptr;

  std::vector<std::function<void()>> calls;  // their buffers keep the tensors alive
};

// Binds a kernel so that it runs without the GIL, and so that a tape can record it.
template <typename... Arguments>
void define_kernel(py::module_& module, const char* name, void (*kernel)(Arguments...)) {
  module.def(name, [kernel](Arguments... arguments) {
    if (Tape::recording) Tape::recording->calls.push_back([=] { kernel(arguments...); });
    py::gil_scoped_release unlocked;
    kernel(arguments...);
  });
}

}  // namespace baton
