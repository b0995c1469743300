// Takes a tensor's memory from its DLPack capsule. A step passes a thousand tensors, and a capsule
// costs a fifth of a NumPy view. It also supports bfloat16.
#pragma once

#include <cstdint>
#include <type_traits>

#include "elements.h"
#include "module.h"

namespace baton {

// DLPack's type code, and the bits of an element.
enum class Type : uint16_t {
  kInt32 = 0x2000,
  kInt64 = 0x4000,
  kUInt8 = 0x0801,
  kFloat16 = 0x1002,
  kFloat32 = 0x2002,
  kBFloat16 = 0x1004
};

constexpr Type type_of(const int32_t*) { return Type::kInt32; }
constexpr Type type_of(const int64_t*) { return Type::kInt64; }
constexpr Type type_of(const uint8_t*) { return Type::kUInt8; }
constexpr Type type_of(const float*) { return Type::kFloat32; }
constexpr Type type_of(const Float16*) { return Type::kFloat16; }
constexpr Type type_of(const BFloat16*) { return Type::kBFloat16; }

// A contiguous tensor in host memory. It keeps the tensor alive, so copying it needs the GIL.
class Buffer {
 public:
  Buffer() = default;

  explicit Buffer(py::capsule capsule) : Buffer(std::move(capsule), 0) {}

  int ndim() const { return tensor_->ndim; }
  int64_t shape(int axis) const { return tensor_->shape[axis]; }
  int64_t size() const { return size_; }
  Type type() const { return Type(tensor_->type_code | tensor_->type_bits << 8); }

  template <typename T>
  T* elements() const {
    T* first = reinterpret_cast<T*>(tensor_->data + tensor_->byte_offset);
    require(type() == type_of(first), "a tensor has the wrong type");
    return first;
  }

 protected:
  // The axes before `first_dense_axis` may have any stride.
  Buffer(py::capsule capsule, int first_dense_axis)
      : capsule_(std::move(capsule)), tensor_(capsule_.get_pointer<DLTensor>()) {
    require(tensor_->device_type == kHost, "a tensor is not on the CPU");
    for (int axis = ndim() - 1; axis >= 0; size_ *= shape(axis--)) {
      require(!tensor_->strides || axis < first_dense_axis || shape(axis) < 2 || !size_ ||
                  tensor_->strides[axis] == size_,
              "a tensor is not contiguous");
    }
  }

  int64_t first_stride() const { return tensor_->strides ? tensor_->strides[0] : size_ / shape(0); }

 private:
  static constexpr int32_t kHost = 1;

  struct DLTensor {
    char* data;
    int32_t device_type, device_id, ndim;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
  };

  py::capsule capsule_;
  const DLTensor* tensor_ = nullptr;
  int64_t size_ = 1;
};

// A tensor that is contiguous but for its first axis, such as one layer's view of a KV pool.
class StridedBuffer : public Buffer {
 public:
  StridedBuffer() = default;
  explicit StridedBuffer(py::capsule capsule) : Buffer(std::move(capsule), 1) {}
  using Buffer::first_stride;
};

// Queries, keys or values: [tokens, heads, dim].
class HeadsBuffer : public StridedBuffer {
 public:
  HeadsBuffer() = default;

  explicit HeadsBuffer(py::capsule capsule) : StridedBuffer(std::move(capsule)) {
    require(ndim() == 3, "shapes differ");
  }

  template <typename T>
  T* head(int64_t token, int index) const {
    return elements<T>() + token * first_stride() + index * shape(2);
  }
};

template <typename T>
const T* elements_or_null(const std::optional<Buffer>& buffer) {
  return buffer ? buffer->elements<T>() : nullptr;
}

// Calls `work` with a null pointer to the buffer's element type.
template <typename Work>
void with_type_of(const Buffer& buffer, Work work) {
  switch (buffer.type()) {
    case Type::kFloat32:
      return work(static_cast<float*>(nullptr));
    case Type::kFloat16:
      return work(static_cast<Float16*>(nullptr));
    case Type::kBFloat16:
      return work(static_cast<BFloat16*>(nullptr));
    default:
      require(false, "unsupported dtype");
  }
}

}  // namespace baton

template <typename T>
struct pybind11::detail::type_caster<T, std::enable_if_t<std::is_base_of_v<baton::Buffer, T>>> {
  PYBIND11_TYPE_CASTER(T, const_name("Buffer"));

  bool load(handle source, bool) {
    if (!PyCapsule_IsValid(source.ptr(), "dltensor")) return false;
    value = T(reinterpret_borrow<capsule>(source));
    return true;
  }
};
