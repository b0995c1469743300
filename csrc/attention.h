// Causal attention that reads paged KV in place.
//
// A task is one KV head of one sequence, with up to sixteen (token, query head) pairs, one in each
// vector lane, so that the softmax needs no sum across lanes. A task with few pairs, as in
// decoding, would leave most lanes empty, and puts dimensions and keys in them instead.
#pragma once

#include "kv_cache.h"

namespace baton {
namespace {

constexpr int kMaxDecodePairs = 8;
constexpr int kMaxPairs = 16;  // in a task
constexpr int kMaxDraftSpan = 6;  // a token, and the most drafts that any method has by default
constexpr int kPairVectors = kMaxPairs / kLanes;
constexpr int kHeadMultiple = 8;
constexpr int kTile = 8 / kPairVectors;  // keys, or output dimensions, whose sums stay in registers
constexpr int kKeys = 16;                // keys for each update of the online softmax
constexpr int kKeyVectors = kKeys / kLanes;
constexpr float kMasked = -1e30f;

// One thread's unit of work: some (token, query head) pairs that share a KV head.
struct Task {
  const int32_t* blocks;
  int kv_head;
  int first_token;     // of the sequence's span, in the batch
  int first_position;  // of that token, in the sequence
  int first_pair, pairs;
};

// How a query and a key give a score, and which keys a query sees.
struct Scoring {
  float query_scale;  // with a soft cap, it includes the division by that
  float softcap;      // or 0
  int window;

  int first_key(int position) const { return std::max(position - window + 1, 0); }

  // Whether `score` changes nothing, for the kKeys keys from `key` on and these queries' positions.
  bool is_identity(int key, int first_position, int last_position) const {
    return !softcap && key + kKeys - 1 <= first_position && key >= first_key(last_position);
  }

  Floats score(Floats product, Ints key, Ints position) const {
    if (softcap) {  // softcap * tanh(product)
      const Floats small = exp_nonpositive(-2.0f * max(product, -product));
      const Floats size = softcap * (1.0f - small) / (1.0f + small);
      product = product < 0.0f ? -size : size;
    }
    // A later key's distance is negative, and so above every window as an unsigned number.
    return Words(position - key) < uint32_t(window) ? product : splat(kMasked);
  }
};

template <typename T>
struct Args {
  const HeadsBuffer& queries;
  T* out;          // [tokens, heads, value_dim]
  const T* sinks;  // [heads], or null
  KVCache cache;
  Scoring scoring;
  int heads;

  struct Pair {
    const T* query;
    T* out;
    int position;
    float row_max, row_sum;  // of the softmax before any key, which has only the sink
  };

  Pair pair(const Task& task, int index) const {
    const int group = heads / cache.kv_heads, ahead = (task.first_pair + index) / group;
    const int64_t token = task.first_token + ahead;
    const int head = task.kv_head * group + (task.first_pair + index) % group;
    return {queries.head<T>(token, head), out + (token * heads + head) * cache.value_dim,
            task.first_position + ahead, sinks ? std::max(float(sinks[head]), kMasked) : kMasked,
            sinks ? 1.0f : 0.0f};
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
    float* value_scratch = scratch + kKeys * cache.head_dim;
    for (int j = 0; j < kKeys; ++j) {
      keys[j] = cache.read<T>(slots[j], kKey, scratch + j * cache.head_dim);
      values[j] = cache.read<T>(slots[j], kValue, value_scratch + j * cache.value_dim);
    }
  }
};

// The online softmax of up to four pairs of a task, which share each load of a key or a value.
template <int kPairs>
class DecodeGroup {
 public:
  template <typename T>
  DecodeGroup(const Args<T>& p, const Task& task, int first_pair)
      : dim_(p.cache.head_dim), value_dim_(p.cache.value_dim), scoring_(p.scoring) {
    for (int i = 0; i < kPairs; ++i) {
      const auto pair = p.pair(task, first_pair + i);
      for (int d = 0; d < dim_; d += kLanes) {
        query_[d / kLanes][i] = load_widened(pair.query + d) * scoring_.query_scale;
      }
      for (int d = 0; d < value_dim_; d += kLanes) acc_[d / kLanes][i] = Floats{};
      row_max_[i] = splat(pair.row_max), row_sum_[i] = Floats{pair.row_sum};
      position_[i] = pair.position;
    }
  }

  int first_key() const { return scoring_.first_key(position_[0]); }
  int last_position() const { return position_[kPairs - 1]; }

  // Attends to `kKeys` keys from position `first` on. It calls `prefetch(j, which)` once for each
  // key and value, spread over the work, since a burst of prefetches would stall.
  template <typename Element, typename Prefetch>
  void attend(const Element* const* keys, const Element* const* values, int first,
              Prefetch prefetch) {
    Floats products[kPairs][kKeyVectors][kLanes];
    for (int j = 0; j < kKeys; j += kSide) {
      for (int s = 0; s < kSide; ++s) prefetch(j + s, kKey);
      Floats sums[kPairs][kSide] = {};
      for (int d = 0; d < dim_ / kLanes; ++d) {
        for (int s = 0; s < kSide; ++s) {
          const Floats key = load_widened(keys[j + s] + d * kLanes);
          for (int i = 0; i < kPairs; ++i) sums[i][s] += query_[d][i] * key;
        }
      }
      for (int i = 0; i < kPairs; ++i) {
        for (int s = 0; s < kSide; ++s) products[i][j / kLanes][j % kLanes + s] = sums[i][s];
      }
    }
    update_softmax(products, first);
    for (int d = 0; d < value_dim_ / kLanes;) {
      const auto prefetch_once = [&](int j) {
        if (d == 0) prefetch(j, kValue);
      };
      if (d + kSide <= value_dim_ / kLanes) {
        add_values<kSide>(values, d, prefetch_once), d += kSide;
      } else {
        add_values<1>(values, d, prefetch_once), ++d;
      }
    }
  }

  template <typename T>
  void write(int i, T* out) const {
    const float denominator = sum(row_sum_[i]);
    for (int d = 0; d < value_dim_; d += kLanes) {
      store_rounded(out + d, acc_[d / kLanes][i] / denominator);
    }
  }

 private:
  // Keys, or vectors of dimensions, whose sums stay in registers.
  static constexpr int kSide = kPairs < 4 || kIsAvx512 ? 4 : 2;

  void update_softmax(Floats (&products)[kPairs][kKeyVectors][kLanes], int first) {
    const bool is_identity = scoring_.is_identity(first, position_[0], last_position());
    Floats new_max[kPairs];
    for (int i = 0; i < kPairs; ++i) {
      new_max[i] = row_max_[i];
      for (int v = 0; v < kKeyVectors; ++v) {
        const Ints key_position = lane_numbers(LaneIndices{}) + (first + v * kLanes);
        const Floats product = row_sums(products[i][v]);
        probs_[i][v] =
            is_identity ? product : scoring_.score(product, key_position, Ints{} + position_[i]);
        new_max[i] = max(new_max[i], probs_[i][v]);
      }
    }
    for (int i = 0; i < kPairs; ++i) {
      new_max[i] = broadcast_max(new_max[i]);
      rescale_[i] = row_max_[i] - new_max[i], row_max_[i] = new_max[i];
      for (Floats& prob : probs_[i]) prob -= new_max[i];
    }
    exp_nonpositive(rescale_);
    for (auto& probs : probs_) exp_nonpositive(probs);
    for (int i = 0; i < kPairs; ++i) {
      row_sum_[i] *= rescale_[i];
      for (const Floats prob : probs_[i]) row_sum_[i] += prob;
    }
  }

  // Updates `kCount` vectors of each pair's output, from vector `d` on.
  template <int kCount, typename Element, typename Prefetch>
  void add_values(const Element* const* values, int d, Prefetch prefetch) {
    Floats sums[kCount][kPairs];
    for (int s = 0; s < kCount; ++s) {
      for (int i = 0; i < kPairs; ++i) sums[s][i] = acc_[d + s][i] * rescale_[i];
    }
#pragma GCC unroll 1
    for (int j = 0; j < kKeys; ++j) {
      prefetch(j);
      for (int s = 0; s < kCount; ++s) {
        const Floats value = load_widened(values[j] + (d + s) * kLanes);
        for (int i = 0; i < kPairs; ++i) {
          sums[s][i] += value * reinterpret_cast<const float*>(probs_[i])[j];
        }
      }
    }
    for (int s = 0; s < kCount; ++s) {
      for (int i = 0; i < kPairs; ++i) acc_[d + s][i] = sums[s][i];
    }
  }

  alignas(64) Floats query_[kMaxHeadDim / kLanes][kPairs], acc_[kMaxHeadDim / kLanes][kPairs];
  alignas(64) Floats probs_[kPairs][kKeyVectors];
  Floats row_max_[kPairs], row_sum_[kPairs], rescale_[kPairs];
  int position_[kPairs];
  const int dim_, value_dim_;
  const Scoring scoring_;
};

// Runs `kPairs` of the task's pairs, from `first_pair` on.
template <int kPairs, typename T>
__attribute__((noinline, flatten)) void attend_decode(const Args<T>& p, const Task& task,
                                                      int first_pair) {
  const KVCache cache = p.cache;
  DecodeGroup<kPairs> group(p, task, first_pair);
  const int last = group.last_position();
  // Blocks are scattered, so the hardware prefetcher cannot predict the next one.
  Slot next[kKeys];
  find_keys(cache, task, group.first_key(), last, next);
  for (const Slot slot : next) cache.prefetch(slot, kKey), cache.prefetch(slot, kValue);
  const auto prefetch = [&](int j, KeyOrValue which) { cache.prefetch(next[j], which); };
  for (int first = group.first_key(); first <= last; first += kKeys) {
    const T *keys[kKeys], *values[kKeys];
    for (int j = 0; j < kKeys; ++j) {
      keys[j] = cache.stored<T>(next[j], kKey), values[j] = cache.stored<T>(next[j], kValue);
    }
    if (first + kKeys <= last) find_keys(cache, task, first + kKeys, last, next);
    if (cache.is_fp8()) {
      const KeyTile<T> tile(cache, task, first, last);
      group.attend(tile.keys, tile.values, first, prefetch);
    } else {
      group.attend(keys, values, first, prefetch);
    }
  }
  for (int i = 0; i < kPairs; ++i) group.write(i, p.pair(task, first_pair + i).out);
}

// Runs a task of up to `kMaxDecodePairs` pairs, as one group or two.
template <typename T>
void attend_in_groups(const Args<T>& p, const Task& task) {
  constexpr decltype(&attend_decode<1, T>) kBySize[] = {attend_decode<1, T>, attend_decode<2, T>,
                                                        attend_decode<3, T>, attend_decode<4, T>};
  const int first_size = task.pairs > 4 ? task.pairs / 2 : task.pairs;
  kBySize[first_size - 1](p, task, 0);
  if (task.pairs > 4) kBySize[task.pairs - first_size - 1](p, task, first_size);
}

template <typename T>
BATON_HOT void attend_prefill(const Args<T>& p, const Task& task) {
  const int dim = p.cache.head_dim, value_dim = p.cache.value_dim;
  const Scoring scoring = p.scoring;
  const float scale = scoring.query_scale;

  alignas(64) Floats query[kMaxHeadDim][kPairVectors], acc[kMaxHeadDim][kPairVectors];
  Ints position[kPairVectors];
  Floats row_max[kPairVectors], row_sum[kPairVectors];
  for (int i = 0; i < kMaxPairs; ++i) {
    const auto pair = p.pair(task, std::min(i, task.pairs - 1));  // spare lanes repeat one
    position[i / kLanes][i % kLanes] = pair.position;
    row_max[i / kLanes][i % kLanes] = pair.row_max, row_sum[i / kLanes][i % kLanes] = pair.row_sum;
    for (int d = 0; d < dim; ++d) query[d][i / kLanes][i % kLanes] = pair.query[d] * scale;
  }
  std::memset(acc, 0, value_dim * sizeof *acc);

  const int last = position[kPairVectors - 1][kLanes - 1];
  for (int first = scoring.first_key(position[0][0]); first <= last; first += kKeys) {
    const KeyTile<T> tile(p.cache, task, first, last);
    Floats prob[kKeys][kPairVectors], rescale[kPairVectors];
    for (int j = 0; j < kKeys; j += kTile) {
      Floats score[kTile][kPairVectors] = {};
      for (int d = 0; d < dim; ++d) {
        for (int i = 0; i < kTile; ++i) {
          for (int v = 0; v < kPairVectors; ++v) score[i][v] += query[d][v] * tile.keys[j + i][d];
        }
      }
      for (int i = 0; i < kTile; ++i) {
        for (int v = 0; v < kPairVectors; ++v) prob[j + i][v] = score[i][v];
      }
    }
    if (!scoring.is_identity(first, position[0][0], last)) {
      for (int j = 0; j < kKeys; ++j) {
        for (int v = 0; v < kPairVectors; ++v) {
          prob[j][v] = scoring.score(prob[j][v], Ints{} + (first + j), position[v]);
        }
      }
    }

    for (int v = 0; v < kPairVectors; ++v) {
      Floats new_max = row_max[v];
      for (auto& key : prob) new_max = max(new_max, key[v]);
      rescale[v] = exp_nonpositive(row_max[v] - new_max);
      row_max[v] = new_max;
      row_sum[v] *= rescale[v];
      for (int j = 0; j < kKeys; j += 4) {
        Floats four[4];
        for (int i = 0; i < 4; ++i) four[i] = prob[j + i][v] - new_max;
        exp_nonpositive(four);
        for (int i = 0; i < 4; ++i) row_sum[v] += prob[j + i][v] = four[i];
      }
    }
    for (int d = 0; d < value_dim; d += kTile) {
      Floats part[kTile][kPairVectors];
      for (int i = 0; i < kTile; ++i) {
        for (int v = 0; v < kPairVectors; ++v) part[i][v] = acc[d + i][v] * rescale[v];
      }
      for (int j = 0; j < kKeys; ++j) {
        for (int i = 0; i < kTile; ++i) {
          for (int v = 0; v < kPairVectors; ++v) part[i][v] += prob[j][v] * tile.values[j][d + i];
        }
      }
      for (int i = 0; i < kTile; ++i) {
        for (int v = 0; v < kPairVectors; ++v) acc[d + i][v] = part[i][v];
      }
    }
  }

  for (int i = 0; i < task.pairs; ++i) {
    T* out = p.pair(task, i).out;
    float row[kMaxHeadDim];
    for (int d = 0; d < value_dim; ++d) row[d] = acc[d][i / kLanes][i % kLanes];
    const float denominator = row_sum[i / kLanes][i % kLanes];
    for_each_vector(value_dim, [&](int d, auto load, auto store) {
      store(out + d, load(row + d) / denominator);
    });
  }
}

void paged_attention(const Buffer& out, const HeadsBuffer& queries, const StridedBuffer& layer,
                     const Buffer& block_tables, const Buffer& rows, const Buffer& starts,
                     const Buffer& lengths, float scale, int window, float softcap,
                     const std::optional<Buffer>& sinks) {
  require(out.ndim() == 3 && out.shape(0) == queries.shape(0) && out.shape(1) == queries.shape(1),
          "the result has another shape");
  const KVCache cache(layer, queries, out.shape(2));
  const int kv_heads = cache.kv_heads, heads = queries.shape(1);
  const auto dims_divide_by = [&](int n) { return !(cache.head_dim % n || cache.value_dim % n); };
  require(dims_divide_by(kHeadMultiple), "unsupported head size");
  require(heads % kv_heads == 0 && (!sinks || sinks->size() == heads), "shapes differ");
  const Scoring scoring{softcap ? scale / softcap : scale, softcap,
                        window ? window : std::numeric_limits<int>::max()};

  const int64_t spans = rows.size();
  require(block_tables.ndim() == 2 && starts.size() > spans && lengths.size() >= spans,
          "a span has no place");
  const int32_t *row = rows.elements<int32_t>(), *start = starts.elements<int32_t>();
  const int32_t* length = lengths.elements<int32_t>();

  const int group = heads / kv_heads;
  std::vector<Task> tasks;
  for (int64_t s = 0; s < spans; ++s) {
    require(0 <= row[s] && row[s] < block_tables.shape(0), "a row is out of range");
    const int32_t* blocks = block_tables.elements<int32_t>() + row[s] * block_tables.shape(1);
    const int size = start[s + 1] - start[s];
    // A token and its drafts take the path that each would take alone, and so round the same. They
    // share a task only if their keys start at one position, since the tiles of keys count from it.
    const int sharing = scoring.first_key(length[s] - 1) ? 1 : std::max(kMaxDecodePairs / group, 1);
    const int piece = size <= kMaxDraftSpan ? sharing : size;
    for (int head = 0; head < kv_heads; ++head) {
      for (int token = 0; token < size; token += piece) {
        const int pairs = std::min(piece, size - token) * group;
        for (int pair = 0; pair < pairs; pair += kMaxPairs) {
          tasks.push_back({blocks, head, start[s] + token, length[s] - size + token, pair,
                           std::min(kMaxPairs, pairs - pair)});
        }
      }
    }
  }

  with_type_of(queries, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    const Args<T> p{queries, out.elements<T>(), elements_or_null<T>(sinks), cache, scoring, heads};
    parallel_for(tasks.size(), [&](int i) {
      if (tasks[i].pairs <= kMaxDecodePairs && dims_divide_by(kLanes)) {
        attend_in_groups(p, tasks[i]);
      } else {
        attend_prefill(p, tasks[i]);
      }
    });
  });
}

}  // namespace
}  // namespace baton
