// The table of vectorized kernels. Each kernels_*.cpp compiles them for one instruction set.
//
// Such a file includes this one before it changes the compiler's target. So every header that the
// kernels need from elsewhere is listed here: the linker keeps one copy of a shared inline
// function, and that copy must run on any processor. The kernels are in an unnamed namespace.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "buffer.h"
#include "packed_weight.h"
#include "thread_pool.h"

#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#define BATON_X86_PATHS 1
#include <immintrin.h>
#endif

namespace baton {

constexpr int kInputMultiple = 32, kOutputMultiple = 8;  // of the weights that `linear` takes
constexpr int kNoToken = -1;

// baton/_native.pyi names the arguments.
struct Kernels {
  using In = const Buffer&;
  using Out = const Buffer&;
  using Optional = const std::optional<Buffer>&;
  using Cache = const StridedBuffer&;
  using Strided = const StridedBuffer&;
  using OptionalStrided = const std::optional<StridedBuffer>&;
  using Heads = const HeadsBuffer&;
  using OptionalHeads = const std::optional<HeadsBuffer>&;
  using Packed = const PackedWeight&;

  void (*linear)(Out, In, In, Optional);
  void (*fp8_linear)(Out, In, In, In, int, Optional);
  void (*dequantize)(Out, In, In, int);
  void (*packed_linear)(Out, In, Packed, Optional);
  void (*packed_dequantize)(Out, Packed);
  void (*packed_experts)(Out, In, Packed, Packed, In, In, Optional, Optional, Optional, float,
                         float, float, float);
  void (*select_experts)(Out, Out, In, Optional, In, int, bool, bool, float, float, int, int);
  void (*add_lora)(Out, In, In, In, In, int, const std::vector<int>&);
  void (*add_rms_norm)(Out, Out, Optional, Optional, float, Optional, In, float, float);
  void (*act_and_mul)(Out, In, float, float, float, float);
  void (*squared_relu)(Out);
  void (*mul_sigmoid)(Out, Strided);
  void (*rotate_and_store)(Heads, OptionalHeads, OptionalHeads, Cache, In, In, Optional, bool,
                           Optional, Optional, float, float, bool);
  void (*paged_attention)(Out, Heads, Cache, In, In, In, In, float, int, float, Optional);
  void (*scan)(Out, Strided, Strided, Strided, Strided, OptionalStrided, In, Optional, In, In,
               Optional, Cache, In, In, In, In, In, int, int, int, int, int, int, float, float);
  void (*gated_norm)(Out, Strided, In, float, int, bool, bool);
  void (*widen_row)(In logits, int64_t row, float* out);
  int (*argmax)(const float* logits, int vocab);
};

extern const Kernels kBaselineKernels, kAvx2Kernels, kAvx512Kernels;

// Each includes the ones before it.
enum class InstructionSet { kBaseline, kAvx2, kAvx512, kAvx512Bf16 };

// The best that the processor has, unless a test has selected another.
InstructionSet selected_instruction_set();
const Kernels& selected_kernels();

}  // namespace baton
