// The threads that share a kernel's work.
//
// A step is hundreds of short loops, on cores that the router and other nodes share. OpenMP would
// wait at each loop for every thread, even one that has lost its core. Here whoever is present does
// the work.
#pragma once

namespace baton {

struct Loop {
  void (*body)(const void* context, int index);
  const void* context;
};

void run_loop(int count, Loop loop);

// Calls `work(index)` for each index below `count`, on as many threads as torch uses. Each thread
// starts on its own run of neighbours. `work` must not throw. Call it without the GIL.
template <typename Work>
void parallel_for(int count, const Work& work) {
  run_loop(count,
           {[](const void* of, int index) { (*static_cast<const Work*>(of))(index); }, &work});
}

}  // namespace baton
