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

void squared_relu(const Buffer& x) {
  require(x.ndim() == 2, "shapes differ");
  const int size = x.shape(1);
  with_type_of(x, [&](auto* type) {
    auto* first = x.elements<std::remove_pointer_t<decltype(type)>>();
    for_each_token(x.shape(0), [&](int64_t token) {
      auto* row = first + token * size;
      for_each_vector(size, [&](int i, auto load, auto store) {
        const Floats positive = max(Floats{}, load(row + i));  // NaN passes through
        store(row + i, positive * positive);
      });
    });
  });
}

void mul_sigmoid(const Buffer& x, const StridedBuffer& gate) {
  require(x.ndim() == 2 && gate.ndim() == 2 && gate.shape(0) == x.shape(0) &&
              (gate.shape(1) == 1 || gate.shape(1) == x.shape(1)),
          "shapes differ");
  const int size = x.shape(1);
  const bool is_by_token = gate.shape(1) == 1;
  with_type_of(x, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    T *first = x.elements<T>(), *first_gate = gate.elements<T>();
    for_each_token(x.shape(0), [&](int64_t token) {
      T *row = first + token * size, *gates = first_gate + token * gate.first_stride();
      for_each_vector(size, [&](int i, auto load, auto store) {
        store(row + i, load(row + i) * sigmoid(is_by_token ? splat(*gates) : load(gates + i)));
      });
    });
  });
}

// What is done to a head before it is used: an RMS norm and then RoPE, each if it is asked for.
template <typename T>
struct HeadTransform {
  bool normalize;
  const T* weight;  // of the norm, or null
  float weight_offset, eps;
  const float* cos_sin;  // [2, pairs]
  int pairs;             // that RoPE rotates, in the head's first dimensions
  bool interleaved;

  bool is_identity() const { return !normalize && !pairs; }

  // `to` may be `from`.
  BATON_HOT void apply(T* to, const T* from, int dim) const {
    float x[kMaxHeadDim];
    for (int i = 0; i < dim; ++i) x[i] = from[i];
    if (normalize) {
      const float scale = inverse_rms(from, dim, eps);
      for (int i = 0; i < dim; ++i) x[i] *= weight ? scale * (weight[i] + weight_offset) : scale;
    }
    const int half = pairs;
    const float *cos = cos_sin, *sin = cos_sin + half;
    if (interleaved) {
      for (int i = 0; i < half; ++i) {
        to[2 * i] = x[2 * i] * cos[i] - x[2 * i + 1] * sin[i];
        to[2 * i + 1] = x[2 * i + 1] * cos[i] + x[2 * i] * sin[i];
      }
    } else {
      for (int i = 0; i < half; ++i) {
        to[i] = x[i] * cos[i] - x[half + i] * sin[i];
        to[half + i] = x[half + i] * cos[i] + x[i] * sin[i];
      }
    }
    for (int i = 2 * half; i < dim; ++i) to[i] = x[i];
  }
};

// Writes one token's keys or its values.
template <typename T>
BATON_HOT void store_heads(const KVCache& cache, int slot, KeyOrValue which, const T* from, int dim,
                           const HeadTransform<T>& transform) {
  alignas(64) char scratch[kMaxHeadDim * sizeof(T)];
  T* transformed = reinterpret_cast<T*>(scratch);
  for (int head = 0; head < cache.kv_heads; ++head, from += dim) {
    if (!transform.is_identity()) transform.apply(transformed, from, dim);
    const Slot to = cache.slot(slot / cache.block_size, head, slot % cache.block_size);
    cache.write(to, which, transform.is_identity() ? from : transformed);
  }
}

void rotate_and_store(const HeadsBuffer& queries, const std::optional<HeadsBuffer>& keys,
                      const std::optional<HeadsBuffer>& values, const StridedBuffer& layer,
                      const Buffer& positions, const Buffer& slots,
                      const std::optional<Buffer>& cos_sin, bool interleaved,
                      const std::optional<Buffer>& query_weight,
                      const std::optional<Buffer>& key_weight, float eps, float weight_offset,
                      bool norms_values) {
  const int64_t tokens = queries.shape(0);
  const int heads = queries.shape(1), dim = queries.shape(2);
  require(dim <= kMaxHeadDim, "unsupported head size");
  require(!cos_sin || (cos_sin->ndim() == 3 && 2 * cos_sin->shape(2) <= dim), "shapes differ");
  require((!query_weight || query_weight->size() == dim) &&
              (!key_weight || key_weight->size() == dim) && !keys == !values,
          "shapes differ");
  std::optional<KVCache> cache;
  if (keys) {
    cache.emplace(layer, queries, values->shape(2));
    require(keys->shape(0) == tokens && keys->shape(1) == cache->kv_heads &&
                keys->shape(2) == dim && values->shape(0) == tokens &&
                values->shape(1) == cache->kv_heads,
            "shapes differ");
    require(keys->type() == queries.type() && values->type() == queries.type(),
            "a tensor has the wrong type");
  }
  require(positions.size() >= tokens && slots.size() >= tokens, "a token has no place");
  const int32_t *position = positions.elements<int32_t>(), *slot = slots.elements<int32_t>();
  for (int64_t token = 0; token < tokens; ++token) {
    require((!cos_sin || (0 <= position[token] && position[token] < cos_sin->shape(0))) &&
                (!cache || (0 <= slot[token] && slot[token] < cache->blocks * cache->block_size)),
            "a position or a slot is out of range");
  }
  with_type_of(queries, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    const T* query_norm = elements_or_null<T>(query_weight);
    const T* key_norm = elements_or_null<T>(key_weight);
    const float* table = elements_or_null<float>(cos_sin);
    const int pairs = cos_sin ? cos_sin->shape(2) : 0;
    const HeadTransform<T> of_value{norms_values, nullptr, 0, eps, nullptr, 0, false};
    for_each_token(tokens, [&](int64_t token) {
      const float* angles = table + int64_t{position[token]} * 2 * pairs;
      const auto with_norm = [&](const T* weight) {
        return HeadTransform<T>{!!weight, weight, weight_offset, eps, angles, pairs, interleaved};
      };
      if (const auto of_query = with_norm(query_norm); !of_query.is_identity()) {
        T* query = queries.head<T>(token, 0);
        for (int head = 0; head < heads; ++head, query += dim) of_query.apply(query, query, dim);
      }
      if (!cache) return;
      store_heads(*cache, slot[token], kKey, keys->head<T>(token, 0), dim, with_norm(key_norm));
      store_heads(*cache, slot[token], kValue, values->head<T>(token, 0), cache->value_dim,
                  of_value);
    });
  });
}

}  // namespace
}  // namespace baton
