// Causal attention that reads paged KV in place.
//
// A task is one KV head of one sequence, with up to sixteen (token, query head) pairs, one in each
// vector lane, so that the softmax needs no sum across lanes. A task with few pairs, as in
// decoding, would leave most lanes empty, and puts dimensions and keys in them instead.
#include <algorithm>
#include <cmath>
#include <type_traits>
#include <vector>

#include "kv_cache.h"
#include "tape.h"
#include "thread_pool.h"

namespace baton {
namespace {

constexpr int kMaxDecodePairs = 8;
constexpr int kTile = 8;  // keys, or output dimensions, whose sums stay in registers
constexpr int kKeys = 16;  // keys for each update of the online softmax
constexpr float kMasked = -1e30f;

// One thread's unit of work: some (token, query head) pairs that share a KV head.
struct Task {
  const int32_t* blocks;
  int kv_head;
  int first_token;     // of the sequence's span, in the batch
  int first_position;  // of that token, in the sequence
  int first_pair, pairs;
};

template <typename T>
struct Args {
  const T* qkv;  // [tokens, heads + 2 * kv_heads, head_dim]
  T* out;        // [tokens, heads, head_dim]
  KVCache cache;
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

// Finds the slots of the keys from `first` on. Those past `last` may hold NaN, so they repeat it.
void find_keys(const KVCache& cache, const Task& task, int first, int last, Slot (&slots)[kKeys]) {
  int block = first / cache.block_size, offset = first % cache.block_size;
  for (int j = 0; j < kKeys; ++j) {
    slots[j] =
        first + j <= last ? cache.slot(task.blocks[block], task.kv_head, offset) : slots[j - 1];
    if (++offset == cache.block_size) ++block, offset = 0;
  }
}

// The next kKeys keys and values of a task, as floats.
template <typename T>
struct KeyTile {
  alignas(64) float scratch[2 * kKeys * kMaxHeadDim];
  const float *keys[kKeys], *values[kKeys];

  KeyTile(const KVCache cache, const Task& task, int first, int last) {
    Slot slots[kKeys];
    find_keys(cache, task, first, last, slots);
    for (int j = 0; j < kKeys; ++j) {
      keys[j] = cache.read<T>(slots[j], kKey, scratch + j * cache.head_dim);
      values[j] = cache.read<T>(slots[j], kValue, scratch + (kKeys + j) * cache.head_dim);
    }
  }
};

// Blocks are scattered, so the hardware prefetcher cannot predict the next one.
void prefetch_keys(const KVCache& cache, const Task& task, int first, int last) {
  Slot slots[kKeys];
  find_keys(cache, task, first, last, slots);
  for (const KeyOrValue which : {kKey, kValue}) {
    for (const Slot slot : slots) cache.prefetch(slot, which);
  }
}

template <typename T>
BATON_HOT void attend_decode(const Args<T>& p, const Task& task) {
  static_assert(kKeys == kLanes);
  constexpr Ints kOffsets = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const int dim = p.head_dim;
  const float scale = 1 / std::sqrt(static_cast<float>(dim));
  alignas(64) float query[kMaxDecodePairs][kMaxHeadDim], acc[kMaxDecodePairs][kMaxHeadDim];
  alignas(64) Floats row_max[kMaxDecodePairs], row_sum[kMaxDecodePairs];
  int position[kMaxDecodePairs] = {};
  for (int i = 0; i < task.pairs; ++i) {
    const auto pair = p.pair(task, i);
    for (int d = 0; d < dim; ++d) query[i][d] = pair.query[d] * scale, acc[i][d] = 0;
    row_max[i] = splat(kMasked), row_sum[i] = Floats{}, position[i] = pair.position;
  }

  const int last = position[task.pairs - 1];
  for (int first = 0; first <= last; first += kKeys) {
    const KeyTile<T> tile(p.cache, task, first, last);
    if (first + kKeys <= last) prefetch_keys(p.cache, task, first + kKeys, last);

    // Each stage runs for all pairs before the next, so that their latencies overlap.
    alignas(64) Floats probs[kMaxDecodePairs], rescale[kMaxDecodePairs];
    for (int i = 0; i < task.pairs; ++i) {
      Floats products[kKeys] = {};
      for (int d = 0; d < dim; d += kLanes) {
        const Floats part = load_floats(query[i] + d);
#pragma GCC unroll 16
        for (int j = 0; j < kKeys; ++j) products[j] += part * load_floats(tile.keys[j] + d);
      }
      probs[i] = kOffsets <= position[i] - first ? row_sums(products) : splat(kMasked);
    }
    for (int i = 0; i < task.pairs; ++i) {
      const Floats new_max = max(row_max[i], broadcast_max(probs[i]));
      probs[i] = exp_nonpositive(probs[i] - new_max);
      rescale[i] = exp_nonpositive(row_max[i] - new_max);
      row_max[i] = new_max, row_sum[i] = row_sum[i] * rescale[i] + probs[i];
    }
    for (int i = 0; i < task.pairs; ++i) {
      const float* prob = reinterpret_cast<const float*>(probs + i);
      for (int d = 0; d < dim; d += kLanes) {
        Floats parts[2] = {load_floats(acc[i] + d) * rescale[i], Floats{}};
        for (int j = 0; j < kKeys; ++j) parts[j % 2] += load_floats(tile.values[j] + d) * prob[j];
        store_floats(acc[i] + d, parts[0] + parts[1]);
      }
    }
  }

  for (int i = 0; i < task.pairs; ++i) {
    T* out = p.pair(task, i).out;
    const float denominator = sum(row_sum[i]);
    for (int d = 0; d < dim; ++d) out[d] = acc[i][d] / denominator;
  }
}

template <typename T>
BATON_HOT void attend_prefill(const Args<T>& p, const Task& task) {
  const int dim = p.head_dim;
  const float scale = 1 / std::sqrt(static_cast<float>(dim));

  alignas(64) Floats query[kMaxHeadDim], acc[kMaxHeadDim];
  Ints position;
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto pair = p.pair(task, std::min(lane, task.pairs - 1));  // spare lanes repeat one
    position[lane] = pair.position;
    for (int d = 0; d < dim; ++d) query[d][lane] = pair.query[d] * scale;
  }
  for (int d = 0; d < dim; ++d) acc[d] = Floats{};

  const int last = position[kLanes - 1];
  Floats row_max = splat(kMasked), row_sum{};
  for (int first = 0; first <= last; first += kKeys) {
    const KeyTile<T> tile(p.cache, task, first, last);
    Floats prob[kKeys], new_max = row_max;
    for (int j = 0; j < kKeys; j += kTile) {
      Floats score[kTile] = {};
      for (int d = 0; d < dim; ++d) {
        for (int i = 0; i < kTile; ++i) score[i] += query[d] * tile.keys[j + i][d];
      }
      for (int i = 0; i < kTile; ++i) {
        prob[j + i] = position >= first + j + i ? score[i] : splat(kMasked);
        new_max = max(new_max, prob[j + i]);
      }
    }

    const Floats rescale = exp_nonpositive(row_max - new_max);
    row_max = new_max;
    row_sum *= rescale;
    for (Floats& w : prob) row_sum += w = exp_nonpositive(w - row_max);
    for (int d = 0; d < dim; d += kTile) {
      Floats part[kTile];
      for (int i = 0; i < kTile; ++i) part[i] = acc[d + i] * rescale;
      for (int j = 0; j < kKeys; ++j) {
        for (int i = 0; i < kTile; ++i) part[i] += prob[j] * tile.values[j][d + i];
      }
      for (int i = 0; i < kTile; ++i) acc[d + i] = part[i];
    }
  }

  for (int lane = 0; lane < task.pairs; ++lane) {
    T* out = p.pair(task, lane).out;
    for (int d = 0; d < dim; ++d) out[d] = acc[d][lane] / row_sum[lane];
  }
}

void paged_attention(const Buffer& out, const Buffer& qkv, const Buffer& layer,
                     const Buffer& block_tables, const Buffer& rows, const Buffer& starts,
                     const Buffer& lengths) {
  const KVCache cache(layer, qkv);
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
    const Args<T> p{qkv.elements<T>(), out.elements<T>(), cache, heads, kv_heads, dim};
    parallel_for(tasks.size(), [&](int i) {
      if (tasks[i].pairs <= kMaxDecodePairs && dim % kLanes == 0) {
        attend_decode(p, tasks[i]);
      } else {
        attend_prefill(p, tasks[i]);
      }
    });
  });
}

}  // namespace

void bind_attention(py::module_& module) {
  define_kernel(module, "paged_attention", paged_attention);
}

}  // namespace baton
