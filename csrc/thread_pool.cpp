// A work-stealing thread pool whose threads spin briefly between loops, and then sleep.
#include "thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace baton {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::microseconds kYieldAfter{30};  // of spinning, a thread offers its core
constexpr std::chrono::milliseconds kSleepAfter{2};     // longer than the gap between two steps
constexpr int kSpins = 128;                        // between two reads of the clock
constexpr uint32_t kMaxStolen = 4;
constexpr int kCacheLineBytes = 64;

int thread_count() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

// Leaves the core's units to its other hardware thread for a moment.
void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins until `is_done()`, or for `timeout`. Returns whether it is done.
template <typename Condition>
bool spin_until(Condition is_done, Clock::duration timeout) {
  const Clock::time_point start = Clock::now();
  while (true) {
    for (int spin = 0; spin < kSpins; ++spin, cpu_relax()) {
      if (is_done()) return true;
    }
    const Clock::duration waited = Clock::now() - start;
    if (waited > timeout) return false;
    if (waited > kYieldAfter) std::this_thread::yield();
  }
}

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : threads_(threads), queues_(threads) {
    for (int thread = 1; thread < threads; ++thread)
      std::thread(&ThreadPool::worker_loop, this, thread).detach();
  }

  void run(int count, Loop loop) {
    const std::lock_guard caller_lock(caller_mutex_);
    loop_ = loop;
    unfinished_ = count;
    const auto start_of = [&](int64_t thread) {
      return uint32_t((count * thread + threads_ - 1) / threads_);
    };
    for (int thread = 0; thread < threads_; ++thread) {
      queues_[thread].remaining.store({start_of(thread), start_of(thread + 1)},
                                      std::memory_order_release);
    }
    ++loops_;
    if (sleepers_) {
      const std::lock_guard sleep_lock(sleep_mutex_);
      wake_up_.notify_all();
    }
    work(0);
    spin_until([&] { return unfinished_ == 0; }, Clock::duration::max());
  }

 private:
  struct alignas(8) Range {
    uint32_t begin, end;
  };
  struct alignas(kCacheLineBytes) WorkQueue {
    std::atomic<Range> remaining{Range{0, 0}};
  };

  // Takes indices from a queue: its owner from the front, and other threads from the back.
  static Range take(WorkQueue& queue, bool is_owner) {
    Range remaining = queue.remaining;
    while (remaining.begin < remaining.end) {
      const uint32_t stolen = std::min((remaining.end - remaining.begin + 1) / 2, kMaxStolen);
      const uint32_t split = is_owner ? remaining.begin + 1 : remaining.end - stolen;
      const Range front{remaining.begin, split}, back{split, remaining.end};
      if (queue.remaining.compare_exchange_weak(remaining, is_owner ? back : front)) {
        return is_owner ? front : back;
      }
    }
    return remaining;
  }

  // `loop_` is read only after taking indices, and cannot change until they are counted as done.
  void work(int thread) {
    int done = 0;
    for (int turn = 0; turn < threads_ && (turn == 0 || unfinished_ > done); ++turn) {
      WorkQueue& queue = queues_[(thread + turn) % threads_];
      for (Range taken; taken = take(queue, turn == 0), taken.begin < taken.end;) {
        for (; taken.begin < taken.end; ++taken.begin, ++done)
          loop_.body(loop_.context, taken.begin);
      }
    }
    unfinished_ -= done;
  }

  [[noreturn]] void worker_loop(int thread) {
    for (uint64_t seen = 0;;) {
      const auto has_new_loop = [&] { return loops_ != seen; };
      if (!spin_until(has_new_loop, kSleepAfter)) {
        std::unique_lock lock(sleep_mutex_);
        ++sleepers_;
        wake_up_.wait(lock, has_new_loop);
        --sleepers_;
      }
      seen = loops_;
      work(thread);
    }
  }

  const int threads_;
  std::vector<WorkQueue> queues_;
  std::mutex caller_mutex_, sleep_mutex_;
  std::condition_variable wake_up_;
  std::atomic<int> sleepers_{0};
  alignas(kCacheLineBytes) Loop loop_{};
  std::atomic<uint64_t> loops_{0};
  alignas(kCacheLineBytes) std::atomic<int> unfinished_{0};
};

ThreadPool& thread_pool() {
  // It is never destroyed, because its threads outlive `main`.
  static ThreadPool* const pool = new ThreadPool(thread_count());
  return *pool;
}

}  // namespace

void run_loop(int count, Loop loop) {
  if (count == 1) return loop.body(loop.context, 0);
  thread_pool().run(count, loop);
}

}  // namespace baton
