// Copies scattered KV blocks from one pool to another.
#include <cstring>

#include "module.h"

namespace baton {
namespace {

// Both pools are one layer's bytes: [blocks, block_bytes].
void copy_blocks(Array<uint8_t> source, Array<uint8_t> target, Array<int32_t> sources,
                 Array<int32_t> targets) {
  require(source.ndim() == 2 && target.ndim() == 2 && source.shape(1) == target.shape(1),
          "the pools' blocks differ in size");
  require(sources.size() == targets.size(), "sources and targets differ in number");
  const int32_t *from = sources.data(), *to = targets.data();
  const py::ssize_t count = sources.size(), block_bytes = source.shape(1);
  for (py::ssize_t i = 0; i < count; ++i) {
    require(0 <= from[i] && from[i] < source.shape(0) && 0 <= to[i] && to[i] < target.shape(0),
            "a block is outside its pool");
  }
  const uint8_t* in = source.data();
  uint8_t* out = target.mutable_data();

  py::gil_scoped_release unlocked;
  for (py::ssize_t i = 0, run; i < count; i += run) {
    run = 1;
    while (i + run < count && from[i + run] == from[i] + run && to[i + run] == to[i] + run) ++run;
    std::memcpy(out + to[i] * block_bytes, in + from[i] * block_bytes, run * block_bytes);
  }
}

}  // namespace

void bind_blocks(py::module_& module) {
  module.def("copy_blocks", copy_blocks, py::arg("source"), py::arg("target").noconvert(),
             py::arg("sources"), py::arg("targets"));
}

}  // namespace baton
