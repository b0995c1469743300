// Runs a kernel's loop on a pool of threads.
//
// A step is hundreds of short loops, on cores that the router and other nodes share. OpenMP would
// wait at each loop for every thread, even one that has lost its core. Here the threads that are
// running steal the work of those that are not.
#pragma once

namespace baton {

struct Loop {
  void (*body)(const void* context, int index);
  const void* context;
};

void run_loop(int count, Loop loop);

// Calls `work(index)` for each index below `count`, on as many threads as torch uses. Each thread
// starts on its own contiguous range. `work` must not throw. Call it without the GIL.
template <typename Work>
void parallel_for(int count, const Work& work) {
  run_loop(count,
           {[](const void* of, int index) { (*static_cast<const Work*>(of))(index); }, &work});
}

}  // namespace baton
