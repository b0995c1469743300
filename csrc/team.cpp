#include "team.h"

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

constexpr std::chrono::microseconds kSelfish{30};  // of waiting, before others may have the core
constexpr std::chrono::milliseconds kAwake{2};     // spans the gap between two steps
constexpr int kSpins = 128;                        // between two looks at the clock
constexpr uint32_t kMostStolen = 4;
constexpr int kLineBytes = 64;

int thread_count() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

// Leaves the core's units to its other hardware thread for a moment.
void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins until `is_over()`, or for `patience`. Returns whether it is over.
template <typename Condition>
bool spin_until(Condition is_over, Clock::duration patience) {
  const Clock::time_point start = Clock::now();
  while (true) {
    for (int spin = 0; spin < kSpins; ++spin, relax()) {
      if (is_over()) return true;
    }
    const Clock::duration waited = Clock::now() - start;
    if (waited > patience) return false;
    if (waited > kSelfish) std::this_thread::yield();
  }
}

class Team {
 public:
  explicit Team(int threads) : threads_(threads), shares_(threads) {
    for (int thread = 1; thread < threads; ++thread)
      std::thread(&Team::serve, this, thread).detach();
  }

  void run(int count, Loop loop) {
    const std::lock_guard one_caller(calling_);
    loop_ = loop;
    unfinished_ = count;
    const auto border = [&](int64_t thread) {
      return uint32_t((count * thread + threads_ - 1) / threads_);
    };
    for (int thread = 0; thread < threads_; ++thread) {
      shares_[thread].left.store({border(thread), border(thread + 1)}, std::memory_order_release);
    }
    ++loops_;
    if (sleepers_) {
      const std::lock_guard none_is_dozing_off(sleeping_);
      alarm_.notify_all();
    }
    work(0);
    spin_until([&] { return unfinished_ == 0; }, Clock::duration::max());
  }

 private:
  struct alignas(8) Range {
    uint32_t begin, end;
  };
  struct alignas(kLineBytes) Share {
    std::atomic<Range> left{Range{0, 0}};
  };

  // Its owner takes from the front of a share, and the others from the back.
  static Range take(Share& share, bool is_owner) {
    Range left = share.left;
    while (left.begin < left.end) {
      const uint32_t stolen = std::min((left.end - left.begin + 1) / 2, kMostStolen);
      const uint32_t cut = is_owner ? left.begin + 1 : left.end - stolen;
      const Range front{left.begin, cut}, back{cut, left.end};
      if (share.left.compare_exchange_weak(left, is_owner ? back : front)) {
        return is_owner ? front : back;
      }
    }
    return left;
  }

  // `loop_` is read only with indices in hand, and cannot change until they are counted as done.
  void work(int thread) {
    int done = 0;
    for (int turn = 0; turn < threads_ && (turn == 0 || unfinished_ > done); ++turn) {
      Share& share = shares_[(thread + turn) % threads_];
      for (Range taken; taken = take(share, turn == 0), taken.begin < taken.end;) {
        for (; taken.begin < taken.end; ++taken.begin, ++done)
          loop_.body(loop_.context, taken.begin);
      }
    }
    unfinished_ -= done;
  }

  [[noreturn]] void serve(int thread) {
    for (uint64_t seen = 0;;) {
      const auto has_news = [&] { return loops_ != seen; };
      if (!spin_until(has_news, kAwake)) {
        std::unique_lock lock(sleeping_);
        ++sleepers_;
        alarm_.wait(lock, has_news);
        --sleepers_;
      }
      seen = loops_;
      work(thread);
    }
  }

  const int threads_;
  std::vector<Share> shares_;
  std::mutex calling_, sleeping_;
  std::condition_variable alarm_;
  std::atomic<int> sleepers_{0};
  alignas(kLineBytes) Loop loop_{};
  std::atomic<uint64_t> loops_{0};
  alignas(kLineBytes) std::atomic<int> unfinished_{0};
};

Team& team() {
  static Team* const never_destroyed = new Team(thread_count());  // its threads outlive `main`
  return *never_destroyed;
}

}  // namespace

void run_loop(int count, Loop loop) {
  if (count == 1) return loop.body(loop.context, 0);
  team().run(count, loop);
}

}  // namespace baton
