// RMS norm, a gate's activation, and RoPE with the KV write, each in one pass over a token.
#pragma once

#include "kv_cache.h"

namespace baton {
namespace {

constexpr int kTokensInTask = 8;

template <typename Work>
void for_each_token(int64_t tokens, Work work) {
  parallel_for((tokens + kTokensInTask - 1) / kTokensInTask, [&](int64_t task) {
    const int64_t first = task * kTokensInTask, end = std::min(first + kTokensInTask, tokens);
    for (int64_t token = first; token < end; ++token) work(token);
  });
}

template <typename T>
float inverse_rms(const T* x, int size, float eps) {
  Floats squares{};
  for_each_vector(size, [&](int i, auto load, auto) { squares += load(x + i) * load(x + i); });
  return 1 / std::sqrt(sum(squares) / size + eps);
}

// The residual becomes (residual + multiplier * norm(update)) * sum_scale, and then is normed.
template <typename T>
struct AddNorm {
  const T *update_weight, *weight;  // without the first, the update has no norm
  float multiplier, sum_scale, eps, offset;
  int size;
};

template <typename T>
BATON_HOT void add_rms_norm_token(T* out, T* residual, const T* update, const AddNorm<T> p) {
  if (update) {
    const float factor = p.multiplier * (p.update_weight ? inverse_rms(update, p.size, p.eps) : 1);
    for_each_vector(p.size, [&](int i, auto load, auto store) {
      Floats added = load(update + i) * factor;
      if (p.update_weight) added *= load(p.update_weight + i) + p.offset;
      store(residual + i, (load(residual + i) + added) * p.sum_scale);
    });
  }
  const float scale = inverse_rms(residual, p.size, p.eps);
  for_each_vector(p.size, [&](int i, auto load, auto store) {
    store(out + i, load(residual + i) * scale * (load(p.weight + i) + p.offset));
  });
}

void add_rms_norm(const Buffer& out, const Buffer& residual, const std::optional<Buffer>& update,
                  const std::optional<Buffer>& update_weight, float multiplier,
                  const std::optional<Buffer>& sum_scale, const Buffer& weight, float eps,
                  float offset) {
  const int size = weight.size();
  require(residual.ndim() == 2 && residual.shape(1) == size && out.size() == residual.size() &&
              (!update || update->size() == residual.size()) &&
              (!update_weight || update_weight->size() == size) &&
              (!sum_scale || sum_scale->size() == 1),
          "shapes differ");
  with_type_of(weight, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    T *to = out.elements<T>(), *sum = residual.elements<T>();
    const T* added = elements_or_null<T>(update);
    const float scale = sum_scale ? float(*sum_scale->elements<T>()) : 1;
    const AddNorm<T> p{
        elements_or_null<T>(update_weight), weight.elements<T>(), multiplier, scale, eps, offset,
        size};
    for_each_token(residual.shape(0), [&](int64_t token) {
      const int64_t at = token * size;
      add_rms_norm_token(to + at, sum + at, added ? added + at : nullptr, p);
    });
  });
}

// `GateActivation` of baton/kernels/layer_options.py.
struct GateActivation {
  float alpha, beta, up_offset, limit;

  // Leaves the result in `gate`. NaN passes through the clamps.
  template <int kCount>
  void apply(Floats (&gate)[kCount], Floats (&up)[kCount]) const {
    for (int i = 0; limit && i < kCount; ++i) {
      gate[i] = gate[i] > limit ? splat(limit) : gate[i];
      up[i] = up[i] > limit ? splat(limit) : max(splat(-limit), up[i]);
    }
    Floats small[kCount];  // e^-|argument|; the argument has the gate's sign
    for (int i = 0; i < kCount; ++i) {
      small[i] = -max(gate[i], -gate[i]) * (beta * gate[i] * gate[i] + alpha);
    }
    exp_nonpositive(small);
    for (int i = 0; i < kCount; ++i) {
      gate[i] = (gate[i] > 0.0f ? gate[i] : gate[i] * small[i]) / (small[i] + 1.0f);
      gate[i] *= up[i] + up_offset;
    }
  }
};

template <typename T>
BATON_HOT void act_and_mul_token(T* out, const T* gates, const T* ups, int size,
                                 const GateActivation activation) {
  constexpr int kCount = 4;
  int first = 0;
  for (; first + kCount * kLanes <= size; first += kCount * kLanes) {
    Floats gate[kCount], up[kCount];
    for (int i = 0; i < kCount; ++i) {
      gate[i] = load_widened(gates + first + i * kLanes);
      up[i] = load_widened(ups + first + i * kLanes);
    }
    activation.apply(gate, up);
    for (int i = 0; i < kCount; ++i) store_rounded(out + first + i * kLanes, gate[i]);
  }
  for_each_vector(size - first, [&](int i, auto load, auto store) {
    Floats gate[1] = {load(gates + first + i)}, up[1] = {load(ups + first + i)};
    activation.apply(gate, up);
    store(out + first + i, gate[0]);
  });
}

void act_and_mul(const Buffer& out, const Buffer& gate_up, float alpha, float beta,
                 float up_offset, float limit) {
  require(out.ndim() == 2 && gate_up.size() == 2 * out.size(), "shapes differ");
  require(alpha > 0 && beta >= 0, "the activation must grow with the gate");
  const int size = out.shape(1);
  with_type_of(out, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    T *to = out.elements<T>(), *from = gate_up.elements<T>();
    for_each_token(out.shape(0), [&](int64_t token) {
      const T* gates = from + 2 * token * size;
      act_and_mul_token(to + token * size, gates, gates + size, size,
                        {alpha, beta, up_offset, limit});
    });
  });
}

template <typename T>
BATON_HOT void rotate_head(T* head, const float* cos_sin, const T* norm, int dim, float eps,
                           bool interleaved) {
  const int half = dim / 2;
  const float scale = norm ? inverse_rms(head, dim, eps) : 1;
  float x[kMaxHeadDim];
  for (int i = 0; i < dim; ++i) x[i] = head[i];
  if (norm) {
    for (int i = 0; i < dim; ++i) x[i] *= scale * float(norm[i]);
  }
  if (interleaved) {
    for (int i = 0; i < half; ++i) {
      head[2 * i] = x[2 * i] * cos_sin[i] - x[2 * i + 1] * cos_sin[half + i];
      head[2 * i + 1] = x[2 * i + 1] * cos_sin[i] + x[2 * i] * cos_sin[half + i];
    }
    return;
  }
  for (int i = 0; i < half; ++i) {
    head[i] = x[i] * cos_sin[i] - x[half + i] * cos_sin[half + i];
    head[half + i] = x[half + i] * cos_sin[i] + x[i] * cos_sin[half + i];
  }
}

template <typename T>
BATON_HOT void write_kv_token(const KVCache& cache, int slot, T* keys_and_values) {
  for (int i = 0; i < 2 * cache.kv_heads; ++i) {
    Slot to = cache.slot(slot / cache.block_size, i % cache.kv_heads, slot % cache.block_size);
    cache.write(to, KeyOrValue(i / cache.kv_heads), keys_and_values + i * cache.head_dim);
  }
}

void rotate_and_store(const Buffer& qkv, const Buffer& cos_sin, const Buffer& layer,
                      const Buffer& positions, const Buffer& slots,
                      const std::optional<Buffer>& query_weight,
                      const std::optional<Buffer>& key_weight, float eps, bool interleaved) {
  const KVCache cache(layer, qkv);
  const int kv_heads = cache.kv_heads, heads = qkv.shape(1) - 2 * kv_heads, dim = cache.head_dim;
  require(positions.size() >= qkv.shape(0) && slots.size() >= qkv.shape(0), "a token has no place");
  const int32_t *position = positions.elements<int32_t>(), *slot = slots.elements<int32_t>();
  for (int64_t token = 0; token < qkv.shape(0); ++token) {
    require(0 <= position[token] && position[token] < cos_sin.size() / dim && 0 <= slot[token] &&
                slot[token] < cache.blocks * cache.block_size,
            "a position or a slot is out of range");
  }
  with_type_of(qkv, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    T* all = qkv.elements<T>();
    const T* query_norm = elements_or_null<T>(query_weight);
    const T* key_norm = elements_or_null<T>(key_weight);
    const float* angles = cos_sin.elements<float>();
    for_each_token(qkv.shape(0), [&](int64_t token) {
      T* first = all + token * (heads + 2 * kv_heads) * dim;
      for (int head = 0; head < heads + kv_heads; ++head) {
        const T* norm = head < heads ? query_norm : key_norm;
        rotate_head(first + head * dim, angles + int64_t{position[token]} * dim, norm, dim, eps,
                    interleaved);
      }
      write_kv_token(cache, slot[token], first + heads * dim);
    });
  });
}

}  // namespace
}  // namespace baton
