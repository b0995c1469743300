// A strided view of a pool, which selects the same byte range of every block.
#pragma once

#include <cstdint>

#include "module.h"

namespace baton {

// A uint8 array [layers, blocks, bytes] whose last axis is contiguous.
class Rows {
 public:
  explicit Rows(const py::array& array) {
    require(array.ndim() == 3 && array.itemsize() == 1 &&
                (array.strides(2) == 1 || array.shape(2) == 1),
            "rows must be bytes, [layers, blocks, size]");
    data_ = static_cast<uint8_t*>(const_cast<void*>(array.data()));
    layers = array.shape(0), blocks_ = array.shape(1), size = array.shape(2);
    layer_stride_ = array.strides(0), block_stride_ = array.strides(1);
  }

  void check(const Array<int32_t>& blocks) const {
    const int32_t* ids = blocks.data();
    for (py::ssize_t i = 0; i < blocks.size(); ++i) {
      require(0 <= ids[i] && ids[i] < blocks_, "a block is outside its pool");
    }
  }

  uint8_t* at(int64_t layer, int64_t block) const {
    return data_ + layer * layer_stride_ + block * block_stride_;
  }

  int64_t layers, size;

 private:
  uint8_t* data_;
  int64_t blocks_, layer_stride_, block_stride_;
};

}  // namespace baton
