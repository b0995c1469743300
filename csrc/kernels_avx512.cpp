// The kernels for processors with AVX-512, with or without its bfloat16 instructions.
#include "kernels.h"

#if BATON_X86_PATHS
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c,bmi,bmi2,avx512f,avx512bw,avx512cd,avx512dq,avx512vl")
#define BATON_LANES 16
#include "kernel_table.h"
#pragma GCC pop_options

const baton::Kernels baton::kAvx512Kernels = kKernelTable;
#endif
