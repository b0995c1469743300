// Samples by the Gumbel-max trick, with keyed noise. baton/kernels/sampling.py gives the rules.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "kernels.h"

namespace baton {
namespace {

constexpr float kMinusInf = -std::numeric_limits<float>::infinity();

uint32_t hash32(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

float gumbel(uint32_t token, const uint32_t* key) {
  const float uniform = ((hash32(hash32(token ^ key[0]) + key[1]) >> 1) + 0.5f) * 0x1p-31f;
  // The winners are where `uniform` is tiny, and that is where a float is finest.
  return -std::log(-std::log1p(-std::min(uniform, 1 - 0x1p-24f)));
}

// Returns the lowest logit that top-k, and then top-p, keeps.
float cutoff(const float* logits, int vocab, float max_logit, float temperature, float top_p,
             int top_k) {
  if (top_k >= vocab && top_p >= 1) return kMinusInf;
  std::vector<float> kept;
  kept.reserve(vocab);
  std::copy_if(logits, logits + vocab, std::back_inserter(kept),
               [](float x) { return x > kMinusInf; });
  const std::greater<float> descending;

  float lowest = kMinusInf;
  if (static_cast<size_t>(top_k) < kept.size()) {
    std::nth_element(kept.begin(), kept.begin() + top_k - 1, kept.end(), descending);
    lowest = kept[top_k - 1];
    const auto ties = std::remove_if(kept.begin(), kept.end(), [&](float x) { return x < lowest; });
    kept.erase(ties, kept.end());
  }
  if (top_p >= 1 || kept.empty()) return lowest;

  const auto mass = [&](auto first, auto last) {
    double sum = 0;
    for (; first != last; ++first) sum += std::exp((*first - max_logit) / temperature);
    return sum;
  };
  // Halve the range that holds the token at which the running mass reaches top_p.
  auto first = kept.begin(), last = kept.end();
  double needed = top_p * mass(first, last);
  while (last - first > 1) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, descending);
    const double above = mass(first, middle);
    if (above >= needed) {
      last = middle;
    } else {
      needed -= above;
      first = middle;
    }
  }
  return *first;
}

int sample_row(const float* logits, int vocab, float temperature, float top_p, int top_k,
               const uint32_t* key) {
  int chosen = selected_kernels().argmax(logits, vocab);
  if (temperature == 0 || chosen == kNoToken) return chosen;

  const float max_logit = logits[chosen];
  const float lowest =
      cutoff(logits, vocab, max_logit, temperature, top_p, top_k > 0 ? top_k : vocab);
  constexpr float kMaxNoise = 22.2f;  // -log(2^-32)
  float best_score = gumbel(chosen, key);
  for (int token = 0; token < vocab; ++token) {
    const float scaled = (logits[token] - max_logit) / temperature;
    if (logits[token] < lowest || scaled + kMaxNoise < best_score) continue;
    if (const float score = scaled + gumbel(token, key); score > best_score) {
      best_score = score;
      chosen = token;
    }
  }
  return chosen;
}

Array<int32_t> sample(const Buffer& logits, Array<float> temperature, Array<float> top_p,
                      Array<int32_t> top_k, Array<int32_t> keys) {
  require(logits.ndim() == 2, "logits must be [rows, vocabulary]");
  const py::ssize_t rows = logits.shape(0), vocab = logits.shape(1);
  require(temperature.size() == rows && top_p.size() == rows && top_k.size() == rows &&
              keys.size() == 2 * rows,
          "each row needs its own parameters");
  Array<int32_t> tokens(rows);
  int32_t* out = tokens.mutable_data();
  with_type_of(logits, [](auto*) {});  // refuses another dtype here, since a task must not throw
  {
    py::gil_scoped_release unlocked;
    parallel_for(rows, [&](py::ssize_t row) {
      const std::unique_ptr<float[]> widened(new float[vocab]);
      selected_kernels().widen_row(logits, row, widened.get());
      out[row] = sample_row(widened.get(), vocab, temperature.data()[row], top_p.data()[row],
                            top_k.data()[row],
                            reinterpret_cast<const uint32_t*>(keys.data()) + 2 * row);
    });
  }
  return tokens;
}

}  // namespace

void bind_sampling(py::module_& module) { module.def("sample", sample); }

}  // namespace baton
