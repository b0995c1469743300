// Causal attention that reads paged KV in place.
//
// A task is one KV head of one sequence, with up to sixteen (token, query head) pairs, one in each
// vector lane, so that the softmax needs no sum across lanes. A task with few pairs, as in
// decoding, would leave most lanes empty, and puts dimensions and keys in them instead.
#include <algorithm>
#include <cmath>
#include <type_traits>
#include <vector>

#include "cache.h"
#include "tape.h"
#include "team.h"

namespace baton {
namespace {

constexpr int kFewPairs = 8;
constexpr int kTile = 8;  // keys, or output dimensions, whose sums stay in registers
constexpr int kKeys = 16;  // keys for each update of the running softmax
constexpr float kMasked = -1e30f;

struct Task {
  const int32_t* blocks;
  int kv_head;
  int first_token;     // of the sequence's span, in the batch
  int first_position;  // of that token, in the sequence
  int first_pair, pairs;
};

template <typename T>
struct Problem {
  const T* qkv;  // [tokens, heads + 2 * kv_heads, head_dim]
  T* out;        // [tokens, heads, head_dim]
  Cache cache;
  int heads, kv_heads, head_dim;

  struct Pair {
    const T* query;
    T* out;
    int position;
  };

  Pair pair(const Task& task, int index) const {
    const int group = heads / kv_heads, ahead = (task.first_pair + index) / group;
    const int64_t token = task.first_token + ahead;
    const int head = task.kv_head * group + (task.first_pair + index) % group;
    return {qkv + (token * (heads + 2 * kv_heads) + head) * head_dim,
            out + (token * heads + head) * head_dim, task.first_position + ahead};
  }
};

// Where the keys from `first` on are. Those past `last` may be anything, so they repeat it.
void find_keys(const Cache& cache, const Task& task, int first, int last, Slot (&slots)[kKeys]) {
  int block = first / cache.block_size, offset = first % cache.block_size;
  for (int j = 0; j < kKeys; ++j) {
    slots[j] =
        first + j <= last ? cache.slot(task.blocks[block], task.kv_head, offset) : slots[j - 1];
    if (++offset == cache.block_size) ++block, offset = 0;
  }
}

template <typename T>
struct KeyTile {
  alignas(64) float scratch[2 * kKeys * kMaxHeadDim];
  const float *keys[kKeys], *values[kKeys];

  KeyTile(const Cache cache, const Task& task, int first, int last) {
    Slot slots[kKeys];
    find_keys(cache, task, first, last, slots);
    for (int j = 0; j < kKeys; ++j) {
      keys[j] = cache.read<T>(slots[j], kKey, scratch + j * cache.head_dim);
      values[j] = cache.read<T>(slots[j], kValue, scratch + (kKeys + j) * cache.head_dim);
    }
  }
};

// Blocks lie anywhere, so the processor cannot guess which comes next.
void prefetch_keys(const Cache& cache, const Task& task, int first, int last) {
  Slot slots[kKeys];
  find_keys(cache, task, first, last, slots);
  for (const Half half : {kKey, kValue}) {
    for (const Slot slot : slots) cache.prefetch(slot, half);
  }
}

template <typename T>
BATON_HOT void attend_few(const Problem<T>& p, const Task& task) {
  static_assert(kKeys == kLanes);
  constexpr Ints kOffsets = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const int dim = p.head_dim;
  const float scale = 1 / std::sqrt(static_cast<float>(dim));
  alignas(64) float query[kFewPairs][kMaxHeadDim], summed[kFewPairs][kMaxHeadDim];
  alignas(64) Floats best[kFewPairs], total[kFewPairs];
  int position[kFewPairs] = {};
  for (int i = 0; i < task.pairs; ++i) {
    const auto pair = p.pair(task, i);
    for (int d = 0; d < dim; ++d) query[i][d] = pair.query[d] * scale, summed[i][d] = 0;
    best[i] = splat(kMasked), total[i] = Floats{}, position[i] = pair.position;
  }

  const int last = position[task.pairs - 1];
  for (int first = 0; first <= last; first += kKeys) {
    const KeyTile<T> tile(p.cache, task, first, last);
    if (first + kKeys <= last) prefetch_keys(p.cache, task, first + kKeys, last);

    // One stage for all pairs, then the next: the pairs' chains of latency overlap.
    alignas(64) Floats weights[kFewPairs], decay[kFewPairs];
    for (int i = 0; i < task.pairs; ++i) {
      Floats products[kKeys] = {};
      for (int d = 0; d < dim; d += kLanes) {
        const Floats part = load_floats(query[i] + d);
#pragma GCC unroll 16
        for (int j = 0; j < kKeys; ++j) products[j] += part * load_floats(tile.keys[j] + d);
      }
      weights[i] = kOffsets <= position[i] - first ? sum_each(products) : splat(kMasked);
    }
    for (int i = 0; i < task.pairs; ++i) {
      const Floats new_best = max(best[i], spread_max(weights[i]));
      weights[i] = exp_nonpositive(weights[i] - new_best);
      decay[i] = exp_nonpositive(best[i] - new_best);
      best[i] = new_best, total[i] = total[i] * decay[i] + weights[i];
    }
    for (int i = 0; i < task.pairs; ++i) {
      const float* weight = reinterpret_cast<const float*>(weights + i);
      for (int d = 0; d < dim; d += kLanes) {
        Floats parts[2] = {load_floats(summed[i] + d) * decay[i], Floats{}};
        for (int j = 0; j < kKeys; ++j) parts[j % 2] += load_floats(tile.values[j] + d) * weight[j];
        store_floats(summed[i] + d, parts[0] + parts[1]);
      }
    }
  }

  for (int i = 0; i < task.pairs; ++i) {
    T* out = p.pair(task, i).out;
    const float all = sum(total[i]);
    for (int d = 0; d < dim; ++d) out[d] = summed[i][d] / all;
  }
}

template <typename T>
BATON_HOT void attend(const Problem<T>& p, const Task& task) {
  const int dim = p.head_dim;
  const float scale = 1 / std::sqrt(static_cast<float>(dim));

  alignas(64) Floats query[kMaxHeadDim], summed[kMaxHeadDim];
  Ints position;
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto pair = p.pair(task, std::min(lane, task.pairs - 1));  // spare lanes repeat one
    position[lane] = pair.position;
    for (int d = 0; d < dim; ++d) query[d][lane] = pair.query[d] * scale;
  }
  for (int d = 0; d < dim; ++d) summed[d] = Floats{};

  const int last = position[kLanes - 1];
  Floats best = splat(kMasked), total{};
  for (int first = 0; first <= last; first += kKeys) {
    const KeyTile<T> tile(p.cache, task, first, last);
    Floats weight[kKeys], new_best = best;
    for (int j = 0; j < kKeys; j += kTile) {
      Floats score[kTile] = {};
      for (int d = 0; d < dim; ++d) {
        for (int i = 0; i < kTile; ++i) score[i] += query[d] * tile.keys[j + i][d];
      }
      for (int i = 0; i < kTile; ++i) {
        weight[j + i] = position >= first + j + i ? score[i] : splat(kMasked);
        new_best = max(new_best, weight[j + i]);
      }
    }

    const Floats decay = exp_nonpositive(best - new_best);
    best = new_best;
    total *= decay;
    for (Floats& w : weight) total += w = exp_nonpositive(w - best);
    for (int d = 0; d < dim; d += kTile) {
      Floats part[kTile];
      for (int i = 0; i < kTile; ++i) part[i] = summed[d + i] * decay;
      for (int j = 0; j < kKeys; ++j) {
        for (int i = 0; i < kTile; ++i) part[i] += weight[j] * tile.values[j][d + i];
      }
      for (int i = 0; i < kTile; ++i) summed[d + i] = part[i];
    }
  }

  for (int lane = 0; lane < task.pairs; ++lane) {
    T* out = p.pair(task, lane).out;
    for (int d = 0; d < dim; ++d) out[d] = summed[d][lane] / total[lane];
  }
}

void paged_attention(const Buffer& out, const Buffer& qkv, const Buffer& layer,
                     const Buffer& block_tables, const Buffer& rows, const Buffer& starts,
                     const Buffer& lengths) {
  const Cache cache(layer, qkv);
  const int kv_heads = cache.kv_heads, heads = qkv.shape(1) - 2 * kv_heads, dim = cache.head_dim;
  require(out.size() == qkv.shape(0) * heads * dim, "the result has another shape");
  require(dim % kTile == 0, "unsupported head size");

  const int64_t spans = rows.size();
  require(block_tables.ndim() == 2 && starts.size() > spans && lengths.size() >= spans,
          "a span has no place");
  const int32_t *row = rows.elements<int32_t>(), *start = starts.elements<int32_t>();
  const int32_t* length = lengths.elements<int32_t>();

  std::vector<Task> tasks;
  for (int64_t s = 0; s < spans; ++s) {
    require(0 <= row[s] && row[s] < block_tables.shape(0), "a row is out of range");
    const int32_t* blocks = block_tables.elements<int32_t>() + row[s] * block_tables.shape(1);
    const int size = start[s + 1] - start[s], pairs = size * (heads / kv_heads);
    for (int head = 0; head < kv_heads; ++head) {
      for (int pair = 0; pair < pairs; pair += kLanes) {
        tasks.push_back(
            {blocks, head, start[s], length[s] - size, pair, std::min(kLanes, pairs - pair)});
      }
    }
  }

  with_type_of(qkv, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    const Problem<T> p{qkv.elements<T>(), out.elements<T>(), cache, heads, kv_heads, dim};
    parallel_for(tasks.size(), [&](int i) {
      if (tasks[i].pairs <= kFewPairs && dim % kLanes == 0) {
        attend_few(p, tasks[i]);
      } else {
        attend(p, tasks[i]);
      }
    });
  });
}

}  // namespace

void bind_attention(py::module_& module) {
  define_kernel(module, "paged_attention", paged_attention);
}

}  // namespace baton
