// Causal attention that reads paged KV in place.
//
// A task is one KV head of one sequence, with up to sixteen (token, query head) pairs, one in each
// vector lane, so that the softmax needs no sum across lanes. A task with few pairs, as in decoding,
// would leave most lanes empty, and puts dimensions and keys in them instead.
#include <algorithm>
#include <cmath>
#include <type_traits>
#include <vector>

#include "elements.h"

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
  const T* qkv;    // [tokens, heads + 2 * kv_heads, head_dim]
  T* out;          // [tokens, heads, head_dim]
  const T* cache;  // [blocks, kv_heads, 2, block_size, head_dim]
  int heads, kv_heads, block_size, head_dim;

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

  // Its value is `block_size * head_dim` further on.
  const T* key(const Task& task, int at) const {
    const int64_t head = int64_t{task.blocks[at / block_size]} * kv_heads + task.kv_head;
    return cache + (2 * head * block_size + at % block_size) * head_dim;
  }
};

// A row of the cache as floats: itself if it can be, else widened into `scratch`.
template <typename T>
const float* as_floats(const T* row, int size, float* scratch) {
  if constexpr (std::is_same_v<T, float>) {
    return row;
  } else {
    for (int i = 0; i < size; ++i) scratch[i] = row[i];
    return scratch;
  }
}

template <typename T>
struct KeyTile {
  alignas(64) float scratch[2][kKeys][kMaxHeadDim];
  const float *keys[kKeys], *values[kKeys];

  KeyTile(const Problem<T>& p, const Task& task, int first, int last) {
    for (int j = 0; j < kKeys; ++j) {
      const T* key = p.key(task, std::min(first + j, last));  // beyond that may be anything
      keys[j] = as_floats(key, p.head_dim, scratch[0][j]);
      values[j] = as_floats(key + p.block_size * p.head_dim, p.head_dim, scratch[1][j]);
    }
  }
};

template <typename T>
BATON_HOT void attend_few(const Problem<T>& p, const Task& task) {
  static_assert(kKeys == kLanes);
  const int dim = p.head_dim;
  const float scale = 1 / std::sqrt(static_cast<float>(dim));
  alignas(64) float query[kFewPairs][kMaxHeadDim], summed[kFewPairs][kMaxHeadDim];
  float best[kFewPairs], total[kFewPairs] = {};
  int position[kFewPairs] = {};
  for (int i = 0; i < task.pairs; ++i) {
    const auto pair = p.pair(task, i);
    for (int d = 0; d < dim; ++d) query[i][d] = pair.query[d] * scale, summed[i][d] = 0;
    best[i] = kMasked, position[i] = pair.position;
  }

  const int last = position[task.pairs - 1];
  for (int first = 0; first <= last; first += kKeys) {
    const KeyTile<T> tile(p, task, first, last);
    for (int i = 0; i < task.pairs; ++i) {
      alignas(64) float weight[kKeys];
      float new_best = best[i];
      for (int j = 0; j < kKeys; ++j) {
        Floats products{};
        for (int d = 0; d < dim; d += kLanes) {
          products += load_floats(query[i] + d) * load_floats(tile.keys[j] + d);
        }
        weight[j] = first + j <= position[i] ? sum(products) : kMasked;
        new_best = std::max(new_best, weight[j]);
      }
      const Floats weights = exp_nonpositive(load_floats(weight) - new_best);
      const Floats decay = exp_nonpositive(splat(best[i] - new_best));
      best[i] = new_best, total[i] = total[i] * decay[0] + sum(weights);
      std::memcpy(weight, &weights, sizeof weights);
      for (int d = 0; d < dim; d += kLanes) {
        Floats parts[2] = {load_floats(summed[i] + d) * decay, Floats{}};
        for (int j = 0; j < kKeys; ++j) parts[j % 2] += load_floats(tile.values[j] + d) * weight[j];
        parts[0] += parts[1];
        std::memcpy(summed[i] + d, parts, sizeof(Floats));
      }
    }
  }

  for (int i = 0; i < task.pairs; ++i) {
    T* out = p.pair(task, i).out;
    for (int d = 0; d < dim; ++d) out[d] = summed[i][d] / total[i];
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
    const KeyTile<T> tile(p, task, first, last);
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

void paged_attention(py::array out, py::array qkv, py::array cache, Array<int32_t> block_tables,
                     Array<int32_t> rows, Array<int32_t> starts, Array<int32_t> lengths) {
  require(qkv.ndim() == 3 && cache.ndim() == 5 && qkv.shape(2) == cache.shape(4), "shapes differ");
  const int kv_heads = cache.shape(1), heads = qkv.shape(1) - 2 * kv_heads, dim = cache.shape(4);
  require(out.size() == qkv.shape(0) * heads * dim, "the result has another shape");
  require(dim <= kMaxHeadDim && dim % kTile == 0, "unsupported head size");

  std::vector<Task> tasks;
  for (py::ssize_t s = 0; s < rows.size(); ++s) {
    const int size = starts.at(s + 1) - starts.at(s), pairs = size * (heads / kv_heads);
    for (int head = 0; head < kv_heads; ++head) {
      for (int pair = 0; pair < pairs; pair += kLanes) {
        tasks.push_back({block_tables.data(rows.at(s), 0), head, starts.at(s), lengths.at(s) - size,
                         pair, std::min(kLanes, pairs - pair)});
      }
    }
  }

  with_type_of(qkv, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    const Problem<T> p{elements<T>(qkv, qkv), elements<T>(out, qkv), elements<T>(cache, qkv),
                       heads, kv_heads, int(cache.shape(3)), dim};
    py::gil_scoped_release unlocked;
#pragma omp parallel for schedule(dynamic)
    for (size_t i = 0; i < tasks.size(); ++i) {
      if (tasks[i].pairs <= kFewPairs && dim % kLanes == 0) {
        attend_few(p, tasks[i]);
      } else {
        attend(p, tasks[i]);
      }
    }
  });
}

}  // namespace

void bind_attention(py::module_& module) { module.def("paged_attention", paged_attention); }

}  // namespace baton
