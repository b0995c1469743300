// Copies scattered KV blocks from one pool to another.
#include <cstring>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "rows.h"

namespace baton {
namespace {

// Copies with non-temporal stores, since this process never reads the blocks again. memcpy would
// use those only for a huge copy, and blocks are small.
void copy(uint8_t* out, const uint8_t* in, size_t size) {
#ifdef __SSE2__
  if (reinterpret_cast<uintptr_t>(out) % 64 == 0) {
    for (; size >= 64; size -= 64, in += 64, out += 64) {
      for (int i = 0; i < 4; ++i) {
        const __m128i part = _mm_loadu_si128(reinterpret_cast<const __m128i*>(in) + i);
        _mm_stream_si128(reinterpret_cast<__m128i*>(out) + i, part);
      }
    }
  }
#endif
  std::memcpy(out, in, size);
}

void copy_blocks(py::array source_array, py::array target_array, Array<int32_t> sources,
                 Array<int32_t> targets) {
  const Rows source(source_array), target(target_array);
  require(source.layers == target.layers && source.size == target.size, "the pools' rows differ");
  require(sources.size() == targets.size(), "sources and targets differ in number");
  source.check(sources);
  target.check(targets);
  const int32_t *from = sources.data(), *to = targets.data();
  const py::ssize_t count = sources.size();

  py::gil_scoped_release unlocked;
  for (int64_t layer = 0; layer < source.layers; ++layer) {
    for (py::ssize_t i = 0; i < count;) {
      const uint8_t* in = source.at(layer, from[i]);
      uint8_t* out = target.at(layer, to[i]);
      int64_t size = source.size;
      while (++i < count && source.at(layer, from[i]) == in + size &&
             target.at(layer, to[i]) == out + size) {
        size += source.size;
      }
      copy(out, in, size);
    }
  }
#ifdef __SSE2__
  _mm_sfence();  // so that the stores are visible when this returns
#endif
}

}  // namespace

void bind_block_copy(py::module_& module) { module.def("copy_blocks", copy_blocks); }

}  // namespace baton
