// The kernels for any processor: SSE2 on x86-64, and NEON on ARM.
#define BATON_LANES 4
#include "kernel_table.h"

const baton::Kernels baton::kBaselineKernels = kKernelTable;
