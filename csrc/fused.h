// RMS norm, SwiGLU's gate, and RoPE with the KV write, each in one pass over a token.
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

template <typename T>
BATON_HOT void add_rms_norm_token(T* out, T* residual, const T* update, const T* weight, int size,
                                  float eps) {
  if (update) {
    for_each_vector(size, [&](int i, auto load, auto store) {
      store(residual + i, load(residual + i) + load(update + i));
    });
  }
  const float scale = inverse_rms(residual, size, eps);
  for_each_vector(size, [&](int i, auto load, auto store) {
    store(out + i, load(residual + i) * scale * load(weight + i));
  });
}

void add_rms_norm(const Buffer& out, const Buffer& residual, const std::optional<Buffer>& update,
                  const Buffer& weight, float eps) {
  const int size = weight.size();
  require(residual.ndim() == 2 && residual.shape(1) == size && out.size() == residual.size() &&
              (!update || update->size() == residual.size()),
          "shapes differ");
  with_type_of(weight, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    T *to = out.elements<T>(), *sum = residual.elements<T>();
    const T *added = elements_or_null<T>(update);
    const T* scale = weight.elements<T>();
    for_each_token(residual.shape(0), [&](int64_t token) {
      const int64_t at = token * size;
      add_rms_norm_token(to + at, sum + at, added ? added + at : nullptr, scale, size, eps);
    });
  });
}

template <int kCount>
inline void silu(Floats (&x)[kCount]) {
  Floats small[kCount];
  for (int i = 0; i < kCount; ++i) small[i] = -max(x[i], -x[i]);
  exp_nonpositive(small);
  for (int i = 0; i < kCount; ++i) {
    x[i] = (x[i] > 0.0f ? x[i] : x[i] * small[i]) / (small[i] + 1.0f);
  }
}

template <typename T>
BATON_HOT void silu_mul_token(T* out, const T* gate, const T* up, int size) {
  constexpr int kCount = 4;
  int first = 0;
  for (; first + kCount * kLanes <= size; first += kCount * kLanes) {
    Floats x[kCount];
    for (int i = 0; i < kCount; ++i) x[i] = load_widened(gate + first + i * kLanes);
    silu(x);
    for (int i = 0; i < kCount; ++i) {
      store_rounded(out + first + i * kLanes, x[i] * load_widened(up + first + i * kLanes));
    }
  }
  for_each_vector(size - first, [&](int i, auto load, auto store) {
    Floats x[1] = {load(gate + first + i)};
    silu(x);
    store(out + first + i, x[0] * load(up + first + i));
  });
}

void silu_mul(const Buffer& out, const Buffer& gate_up) {
  require(out.ndim() == 2 && gate_up.size() == 2 * out.size(), "shapes differ");
  const int size = out.shape(1);
  with_type_of(out, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    T *to = out.elements<T>(), *from = gate_up.elements<T>();
    for_each_token(out.shape(0), [&](int64_t token) {
      silu_mul_token(to + token * size, from + 2 * token * size, from + (2 * token + 1) * size,
                     size);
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
