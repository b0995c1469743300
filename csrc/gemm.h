// What the matrix multiplications share.
#pragma once

#include "simd.h"

namespace baton {
namespace {

constexpr int kRowsInTask = 32;  // so that threads do not write to the same cache line

// Memory for `size` elements, which is aligned to a cache line and not initialized.
template <typename T>
class Scratch {
 public:
  explicit Scratch(size_t size) : lines_(new Line[size * sizeof(T) / sizeof(Line) + 1]) {}
  operator T*() const { return reinterpret_cast<T*>(lines_.get()); }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
};

// Returns such memory for a task. It is valid until the same thread asks again.
template <typename T>
T* thread_scratch(size_t size) {
  thread_local Scratch<T> memory(0);
  thread_local size_t capacity = 0;
  if (size > capacity) memory = Scratch<T>(size), capacity = size;
  return memory;
}

// Gives a GEMM the rows of a weight that is not stored as plain elements.
template <typename T>
struct WeightReader {
  // Returns [end_row - first_row, inputs], which is valid until the same thread reads again.
  virtual const T* read(int first_row, int end_row) const = 0;
};

// The operands of out = x @ weight.T + bias.
template <typename T>
struct Gemm {
  T* out;           // [tokens, outputs]
  const T* x;       // [tokens, inputs]
  const T* weight;  // [outputs, inputs], or null if there is a reader
  const T* bias;    // [outputs], or null
  int tokens, inputs, outputs;
  const WeightReader<T>* reader = nullptr;

  const T* rows(int first, int end) const {
    return reader ? reader->read(first, end) : weight + int64_t{first} * inputs;
  }
  int tasks() const { return (outputs + kRowsInTask - 1) / kRowsInTask; }
};

}  // namespace
}  // namespace baton
