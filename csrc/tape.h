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

}  // namespace baton
