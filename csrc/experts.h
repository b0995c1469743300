// A mixture of experts with packed weights: selects each token's experts, and runs them.
#pragma once

#include "packed_linear.h"

namespace baton {
namespace {
namespace experts {

// Returns the best of `count` scores that is not `taken`, and takes it. NaN is the best, so that it
// reaches the output. Of equal scores, the first wins.
inline int take_best(const float* scores, char* taken, int count) {
  int best = -1;
  for (int i = 0; i < count; ++i) {
    if (!taken[i] && (best < 0 || scores[i] > scores[best] || scores[i] != scores[i])) best = i;
  }
  taken[best] = true;
  return best;
}

// `RoutingConfig` of baton/kernels/metadata.py.
struct Routing {
  int top_k;
  bool use_sigmoid, renormalize;
  float min_weight_sum, scaling_factor;
  int num_groups, topk_groups;

  // Replaces a token's logits with their scores.
  void score(float* values, int count) const {
    if (use_sigmoid) {
      for (int i = 0; i < count; ++i) values[i] = 1 / (1 + std::exp(-values[i]));
      return;
    }
    const float largest = *std::max_element(values, values + count);
    float total = 0;
    for (int i = 0; i < count; ++i) total += values[i] = std::exp(values[i] - largest);
    for (int i = 0; i < count; ++i) values[i] /= total;
  }

  // Marks the experts outside the best groups as taken.
  void exclude_groups(const float* biased, char* taken, int count) const {
    const int size = count / num_groups;
    std::vector<float> scores(num_groups);
    for (int group = 0, first = 0; group < num_groups; ++group, first += size) {
      for (int i = 0; i < 2; ++i) {
        scores[group] += biased[first + take_best(biased + first, taken + first, size)];
      }
    }
    std::vector<char> is_selected(num_groups);
    for (int i = 0; i < topk_groups; ++i) take_best(scores.data(), is_selected.data(), num_groups);
    for (int i = 0; i < count; ++i) taken[i] = !is_selected[i / size];
  }

  __attribute__((noinline)) void select(float* scores, const float* correction, int count,
                                        int32_t* ids, float* weights) const {
    score(scores, count);
    std::vector<float> biased(scores, scores + count);
    for (int i = 0; correction && i < count; ++i) biased[i] += correction[i];
    std::vector<char> taken(count);
    if (topk_groups < num_groups) exclude_groups(biased.data(), taken.data(), count);
    float total = 0;
    for (int k = 0; k < top_k; ++k) {
      ids[k] = take_best(biased.data(), taken.data(), count);
      total += weights[k] = scores[ids[k]];
    }
    const float divisor = renormalize ? std::max(total, min_weight_sum) : 1;
    for (int k = 0; k < top_k; ++k) weights[k] = weights[k] / divisor * scaling_factor;
  }
};

void select_experts(const Buffer& ids, const Buffer& weights, const Buffer& logits,
                    const std::optional<Buffer>& correction_bias, const Buffer& query_start_loc,
                    int top_k, bool use_sigmoid, bool renormalize, float min_weight_sum,
                    float scaling_factor, int num_groups, int topk_groups) {
  require(logits.ndim() == 2 && ids.size() == logits.shape(0) * top_k &&
              weights.size() == ids.size() && query_start_loc.size() > 0 &&
              (!correction_bias || correction_bias->size() == logits.shape(1)),
          "shapes differ");
  const int count = logits.shape(1);
  const bool has_groups = topk_groups < num_groups;
  require(!has_groups || (topk_groups > 0 && count % num_groups == 0 && count >= 2 * num_groups),
          "the experts do not form such groups");
  require(0 < top_k && top_k <= (has_groups ? count / num_groups * topk_groups : count),
          "a token cannot take that many experts");
  const Routing routing{top_k,          use_sigmoid, renormalize, min_weight_sum,
                        scaling_factor, num_groups,  topk_groups};
  const int real_tokens = query_start_loc.elements<int32_t>()[query_start_loc.size() - 1];
  const float* correction = elements_or_null<float>(correction_bias);
  int32_t* to_ids = ids.elements<int32_t>();
  float* to_weights = weights.elements<float>();
  std::vector<float> scores(logits.size());
  with_type_of(logits, [&](auto* type) {
    const auto* from = logits.elements<std::remove_pointer_t<decltype(type)>>();
    std::copy_n(from, scores.size(), scores.data());
  });
  for_each_token(logits.shape(0), [&](int64_t token) {
    int32_t* own = to_ids + token * top_k;
    routing.select(&scores[token * count], correction, count, own, to_weights + token * top_k);
    if (token >= real_tokens) std::fill_n(own, top_k, -1);
  });
}

// Runs the selected experts one after another, each on the tokens that selected it.
void packed_experts(const Buffer& out, const Buffer& x, const PackedWeight& gate_up,
                    const PackedWeight& down, const Buffer& ids, const Buffer& weights,
                    const std::optional<Buffer>& shared, const std::optional<Buffer>& gate_up_bias,
                    const std::optional<Buffer>& down_bias, float alpha, float beta,
                    float up_offset, float limit) {
  const int64_t count = gate_up.experts, hidden = gate_up.inputs, inner = down.inputs;
  require(down.experts == count && gate_up.outputs == 2 * inner && down.outputs == hidden,
          "the experts' two weights do not fit each other");
  require(x.ndim() == 2 && x.shape(1) == hidden && ids.ndim() == 2 && ids.shape(0) == x.shape(0) &&
              weights.size() == ids.size() && (!shared || shared->size() == x.size()),
          "shapes differ");
  require(out.size() == x.size() && (!gate_up_bias || gate_up_bias->size() == count * 2 * inner) &&
              (!down_bias || down_bias->size() == count * hidden),
          "the result or the bias has another shape");
  require(alpha > 0 && beta >= 0, "the activation must grow with the gate");
  const int top_k = ids.shape(1);
  const int32_t* selected = ids.elements<int32_t>();
  const float* factors = weights.elements<float>();
  std::vector<std::vector<int>> pairs(count);  // of each expert, as indices into `ids`
  size_t most = 0;
  for (int pair = 0; pair < ids.size(); ++pair) {
    require(-1 <= selected[pair] && selected[pair] < count, "an expert is out of range");
    if (selected[pair] < 0) continue;
    pairs[selected[pair]].push_back(pair);
    most = std::max(most, pairs[selected[pair]].size());
  }
  std::vector<float> totals(x.size());
  with_type_of(x, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    T* result = out.elements<T>();
    const T *from = x.elements<T>(), *added = elements_or_null<T>(shared);
    const auto bias_of = [](const std::optional<Buffer>& bias, int64_t first) {
      return bias ? bias->elements<T>() + first : nullptr;
    };
    const Scratch<T> rows(most * hidden), gates(most * 2 * inner), gated(most * inner);
    for (int expert = 0; expert < count; ++expert) {
      const std::vector<int>& own = pairs[expert];
      const int tokens = own.size();
      if (!tokens) continue;
      for_each_token(tokens, [&](int64_t i) {
        std::copy_n(from + own[i] / top_k * hidden, hidden, rows + i * hidden);
      });
      packed::multiply<T>({gate_up, expert}, gates, rows, bias_of(gate_up_bias, expert * 2 * inner),
                          tokens);
      for_each_token(tokens, [&](int64_t i) {
        const T* gate = gates + i * 2 * inner;
        act_and_mul_token<T>(gated + i * inner, gate, gate + inner, inner,
                             {alpha, beta, up_offset, limit});
      });
      packed::multiply<T>({down, expert}, rows, gated, bias_of(down_bias, expert * hidden), tokens);
      for (int64_t i = 0; i < tokens; ++i) {  // on one thread, as a token may name an expert twice
        float* total = &totals[own[i] / top_k * hidden];
        for_each_vector(hidden, [&](int at, auto load, auto store) {
          store(total + at, load(total + at) + load(rows + i * hidden + at) * factors[own[i]]);
        });
      }
    }
    for_each_token(x.shape(0), [&](int64_t token) {
      for_each_vector(hidden, [&](int i, auto load, auto store) {
        const int64_t at = token * hidden + i;
        store(result + at, added ? load(&totals[at]) + load(added + at) : load(&totals[at]));
      });
    });
  });
}

}  // namespace experts
}  // namespace
}  // namespace baton
