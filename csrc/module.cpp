// baton._native: hot loops that run without the GIL. It takes buffers and does not link libtorch.
#include "module.h"

PYBIND11_MODULE(_native, module) {
  baton::bind_block_copy(module);
  baton::bind_kernels(module);
  baton::bind_sampling(module);
  baton::bind_sockets(module);
  baton::bind_tape(module);
}
