// Selects the instruction set, and binds its kernels.
#include "kernels.h"

#include <atomic>
#include <string>

#include "tape.h"

namespace baton {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "avx512_bf16"};

InstructionSet best_instruction_set() {
#if BATON_X86_PATHS
  __builtin_cpu_init();
  if (__builtin_cpu_supports("x86-64-v4")) {
    return __builtin_cpu_supports("avx512bf16") ? InstructionSet::kAvx512Bf16
                                                : InstructionSet::kAvx512;
  }
  if (__builtin_cpu_supports("x86-64-v3")) return InstructionSet::kAvx2;
#endif
  return InstructionSet::kBaseline;
}

std::atomic<InstructionSet> selected{best_instruction_set()};

std::vector<std::string> instruction_sets() {
  return {kNames, kNames + static_cast<int>(best_instruction_set()) + 1};
}

void select_instruction_set(const std::string& name) {
  const std::vector<std::string> names = instruction_sets();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) {
    throw py::value_error(py::str("this processor has no instruction set {!r}; select one of {}")
                              .format(name, names));
  }
  selected = static_cast<InstructionSet>(found - names.begin());
}

bool has_amx() {
#if BATON_X86_PATHS
  return __builtin_cpu_supports("amx-bf16");
#else
  return false;
#endif
}

// Binds a kernel so that it runs without the GIL, and so that a tape can record it.
template <typename... Arguments>
void define_kernel(py::module_& module, const char* name, void (*Kernels::*entry)(Arguments...)) {
  module.def(name, [entry](Arguments... arguments) {
    const auto kernel = selected_kernels().*entry;
    if (Tape::recording) Tape::recording->calls.push_back([=] { kernel(arguments...); });
    py::gil_scoped_release unlocked;
    kernel(arguments...);
  });
}

}  // namespace

InstructionSet selected_instruction_set() { return selected; }

const Kernels& selected_kernels() {
#if BATON_X86_PATHS
  if (selected >= InstructionSet::kAvx512) return kAvx512Kernels;
  if (selected == InstructionSet::kAvx2) return kAvx2Kernels;
#endif
  return kBaselineKernels;
}

void bind_kernels(py::module_& module) {
  py::class_<PackedWeight>(module, "PackedWeight")
      .def(py::init<Buffer, Buffer, std::optional<Buffer>, std::optional<Buffer>, int, int, bool,
                    int, int, int>());
  define_kernel(module, "linear", &Kernels::linear);
  define_kernel(module, "fp8_linear", &Kernels::fp8_linear);
  define_kernel(module, "dequantize", &Kernels::dequantize);
  define_kernel(module, "packed_linear", &Kernels::packed_linear);
  define_kernel(module, "packed_dequantize", &Kernels::packed_dequantize);
  define_kernel(module, "packed_experts", &Kernels::packed_experts);
  define_kernel(module, "select_experts", &Kernels::select_experts);
  define_kernel(module, "add_lora", &Kernels::add_lora);
  define_kernel(module, "add_rms_norm", &Kernels::add_rms_norm);
  define_kernel(module, "act_and_mul", &Kernels::act_and_mul);
  define_kernel(module, "squared_relu", &Kernels::squared_relu);
  define_kernel(module, "mul_sigmoid", &Kernels::mul_sigmoid);
  define_kernel(module, "rotate_and_store", &Kernels::rotate_and_store);
  define_kernel(module, "paged_attention", &Kernels::paged_attention);
  define_kernel(module, "scan", &Kernels::scan);
  define_kernel(module, "gated_norm", &Kernels::gated_norm);
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", [] { return kNames[static_cast<int>(selected.load())]; });
  module.def("select_instruction_set", select_instruction_set);
  module.def("has_amx", has_amx);
  module.attr("LINEAR_INPUT_MULTIPLE") = kInputMultiple;
  module.attr("LINEAR_OUTPUT_MULTIPLE") = kOutputMultiple;
}

}  // namespace baton
