// The kernels for processors with AVX2, FMA and F16C.
#include "kernels.h"

#if BATON_X86_PATHS
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c,bmi,bmi2")
#define BATON_LANES 8
#include "kernel_table.h"
#pragma GCC pop_options

const baton::Kernels baton::kAvx2Kernels = kKernelTable;
#endif
