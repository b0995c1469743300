// Causal attention that reads paged KV in place.
//
// A task is one KV head of one sequence, with up to sixteen (token, query head) pairs, one in each
// vector lane. So the softmax needs no sum across lanes, and a token's result does not depend on
// how its prompt was cut into chunks or on what shares its batch.
#include <algorithm>
#include <cmath>
#include <type_traits>
#include <vector>

#include "module.h"
#include "simd.h"

namespace baton {
namespace {

constexpr int kMaxHeadDim = 256;
constexpr int kTile = 8;  // keys, or output dimensions, whose sums stay in registers
constexpr int kKeys = 16;  // keys for each update of the running softmax
constexpr float kMasked = -1e30f;

struct Problem {
  const float* queries;  // [tokens, heads, head_dim]
  float* out;            // the same
  const void* cache;     // [blocks, kv_heads, 2, block_size, head_dim]
  int heads, kv_heads, block_size, head_dim;
};

struct Task {
  const int32_t* blocks;
  int kv_head;
  int first_token;     // of the sequence's span, in the batch
  int first_position;  // of that token, in the sequence
  int first_pair, pairs;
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
void attend(const Problem& p, const Task& task) {
  const int dim = p.head_dim, group = p.heads / p.kv_heads;
  const int64_t half_block = int64_t{p.block_size} * dim;
  const float scale = 1 / std::sqrt(static_cast<float>(dim));

  alignas(64) Floats query[kMaxHeadDim], sum[kMaxHeadDim];
  int64_t offset[kLanes];
  Ints position;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int pair = task.first_pair + std::min(lane, task.pairs - 1);  // spare lanes repeat one
    const int64_t token = task.first_token + pair / group;
    offset[lane] = (token * p.heads + task.kv_head * group + pair % group) * dim;
    position[lane] = task.first_position + pair / group;
    for (int d = 0; d < dim; ++d) query[d][lane] = p.queries[offset[lane] + d] * scale;
  }
  for (int d = 0; d < dim; ++d) sum[d] = Floats{};

  const int last = position[kLanes - 1];
  Floats best = splat(kMasked), total{};
  for (int first = 0; first <= last; first += kKeys) {
    alignas(64) float scratch[2][kKeys][kMaxHeadDim];
    const float *keys[kKeys], *values[kKeys];
    for (int j = 0; j < kKeys; ++j) {
      const int at = std::min(first + j, last);  // what lies beyond may be anything, even NaN
      const int64_t head = int64_t{task.blocks[at / p.block_size]} * p.kv_heads + task.kv_head;
      const T* key = static_cast<const T*>(p.cache) + 2 * head * half_block;
      key += at % p.block_size * dim;
      keys[j] = as_floats(key, dim, scratch[0][j]);
      values[j] = as_floats(key + half_block, dim, scratch[1][j]);
    }

    Floats weight[kKeys], new_best = best;
    for (int j = 0; j < kKeys; j += kTile) {
      Floats score[kTile] = {};
      for (int d = 0; d < dim; ++d) {
        for (int i = 0; i < kTile; ++i) score[i] += query[d] * keys[j + i][d];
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
      for (int i = 0; i < kTile; ++i) part[i] = sum[d + i] * decay;
      for (int j = 0; j < kKeys; ++j) {
        for (int i = 0; i < kTile; ++i) part[i] += weight[j] * values[j][d + i];
      }
      for (int i = 0; i < kTile; ++i) sum[d + i] = part[i];
    }
  }

  for (int lane = 0; lane < task.pairs; ++lane) {
    for (int d = 0; d < dim; ++d) p.out[offset[lane] + d] = sum[d][lane] / total[lane];
  }
}

BATON_HOT void attend_float32(const Problem& p, const Task& task) { attend<float>(p, task); }
BATON_HOT void attend_float16(const Problem& p, const Task& task) { attend<Float16>(p, task); }
BATON_HOT void attend_bfloat16(const Problem& p, const Task& task) { attend<BFloat16>(p, task); }

void paged_attention(Array<float> out, Array<float> queries, py::array cache,
                     Array<int32_t> block_tables, Array<int32_t> rows, Array<int32_t> starts,
                     Array<int32_t> lengths) {
  require(queries.ndim() == 3 && out.size() == queries.size(), "queries and out differ");
  require(cache.ndim() == 5 && cache.flags() & py::array::c_style, "the cache has another layout");
  const Problem p{queries.data(),      out.mutable_data(),  cache.data(),       int(queries.shape(1)),
                  int(cache.shape(1)), int(cache.shape(3)), int(cache.shape(4))};
  require(p.head_dim == queries.shape(2), "queries and keys differ in size");
  require(p.head_dim <= kMaxHeadDim && p.head_dim % kTile == 0, "unsupported head size");
  const char type = cache.dtype().char_();  // NumPy has no bfloat16: it comes as int16
  require(type == 'f' || type == 'e' || type == 'h', "unsupported cache dtype");
  const auto run = type == 'f' ? attend_float32 : type == 'e' ? attend_float16 : attend_bfloat16;

  std::vector<Task> tasks;
  for (py::ssize_t s = 0; s < rows.size(); ++s) {
    const int size = starts.at(s + 1) - starts.at(s), pairs = size * (p.heads / p.kv_heads);
    for (int head = 0; head < p.kv_heads; ++head) {
      for (int pair = 0; pair < pairs; pair += kLanes) {
        tasks.push_back({block_tables.data(rows.at(s), 0), head, starts.at(s), lengths.at(s) - size,
                         pair, std::min(kLanes, pairs - pair)});
      }
    }
  }

  py::gil_scoped_release unlocked;
#pragma omp parallel for schedule(dynamic)
  for (size_t i = 0; i < tasks.size(); ++i) run(p, tasks[i]);
}

}  // namespace

void bind_attention(py::module_& module) {
  module.def("paged_attention", paged_attention, py::arg("out").noconvert(), py::arg("queries"),
             py::arg("cache"), py::arg("block_tables"), py::arg("rows"), py::arg("starts"),
             py::arg("lengths"));
}

}  // namespace baton
