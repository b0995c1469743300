// The passes over a row of logits that every sampled token needs.
#pragma once

#include "simd.h"

namespace baton {
namespace {

BATON_HOT void widen_row(const Buffer& logits, int64_t row, float* out) {
  const int64_t vocab = logits.shape(1);
  with_type_of(logits, [&](auto* type) {
    const auto* from = logits.elements<std::remove_pointer_t<decltype(type)>>() + row * vocab;
    for (int64_t token = 0; token < vocab; ++token) out[token] = from[token];
  });
}

// Returns the first highest logit's token, or kNoToken if it is not finite. NaN counts as infinity.
BATON_HOT int argmax(const float* logits, int vocab) {
  constexpr float kInf = std::numeric_limits<float>::infinity();
  Floats maxima = splat(-kInf);
  int token = 0;
  for (; token + kLanes <= vocab; token += kLanes) {
    const Floats x = load_floats(logits + token);
    maxima = max(x < kInf ? x : splat(kInf), maxima);
  }
  float max_logit = broadcast_max(maxima)[0];
  for (; token < vocab; ++token) max_logit = std::max(max_logit, std::min(kInf, logits[token]));
  return std::isfinite(max_logit) ? std::find(logits, logits + vocab, max_logit) - logits
                                  : kNoToken;
}

}  // namespace
}  // namespace baton
