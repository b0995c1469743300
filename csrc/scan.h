// The scan of a recurrent layer, and its gated norm. baton/kernels/scan_types.py has the formulas
// and the layout of a head's state and log.
//
// It takes one token at a time, for prompts too. The columns of a state are independent, so a strip
// of them stays in the L1 cache for a run of tokens.
#pragma once

#include "fused.h"

namespace baton {
namespace {
namespace recurrent {

constexpr int kRunTokens = 32;
constexpr float kL2NormEps = 1e-6f;

// One head's state or log: a run of bytes that goes on from block to block.
struct PagedBytes {
  uint8_t* first;  // the head's part of block 0
  const int32_t* blocks;
  int64_t block_stride;
  int page_bytes;

  template <typename Copy>
  void for_each_piece(int offset, int size, Copy copy) const {
    int page = offset / page_bytes, within = offset % page_bytes;
    for (int done = 0; done < size; within = 0) {
      const int count = std::min(size - done, page_bytes - within);
      copy(first + blocks[page++] * block_stride + within, done, count);
      done += count;
    }
  }

  // These two move `count` elements of type T, at a byte offset, to or from floats.
  template <typename T>
  void read(int offset, float* to, int count) const {
    for_each_piece(offset, count * sizeof(T), [&](const uint8_t* piece, int done, int size) {
      for_each_vector(size / sizeof(T), [&](int i, auto load, auto store) {
        store(to + done / sizeof(T) + i, load(reinterpret_cast<const T*>(piece) + i));
      });
    });
  }

  template <typename T>
  void write(int offset, const float* from, int count) const {
    for_each_piece(offset, count * sizeof(T), [&](uint8_t* piece, int done, int size) {
      for_each_vector(size / sizeof(T), [&](int i, auto load, auto store) {
        store(reinterpret_cast<T*>(piece) + i, load(from + done / sizeof(T) + i));
      });
    });
  }
};

// Rows of a [tokens, size] input.
template <typename T>
struct Input {
  const T* first;
  int64_t stride;

  const T* at(int64_t token, int column) const { return first + token * stride + column; }
};

// What all heads and spans of a call share.
template <typename T>
struct Layer {
  T* out;
  Input<T> queries, keys, values, decay, beta;  // beta is null for Mamba-2
  const T *conv, *conv_bias;
  const float *a_log, *dt_bias, *skip;
  int heads, key_size, key_dim, value_dim, decay_dim, conv_width, log_tokens;
  float min_step, max_step;
};

struct Span {
  int first_token, start, end, state_from, state_to;
};

// Takes one head through one span, in runs of positions that are all logged or all new.
template <typename T>
class HeadScan {
 public:
  HeadScan(const Layer<T>& layer, int head, int key_head, std::vector<float>& memory)
      : layer_(layer),
        head_(head),
        key_head_(key_head),
        key_dim_(layer.key_dim),
        value_dim_(layer.value_dim),
        channels_(2 * key_dim_ + value_dim_),
        past_(layer.conv_width - 1),
        // The extra cache line keeps a strip's rows out of each other's cache sets.
        stride_((value_dim_ + 15) / 16 * 16 + 16) {
    const std::pair<float**, int> arrays[] = {
        {&matrix_, key_dim_ * stride_},     {&values_, kRunTokens * stride_},
        {&outputs_, kRunTokens * stride_},  {&queries_, kRunTokens * key_dim_},
        {&keys_, kRunTokens * key_dim_},    {&log_decays_, kRunTokens * key_dim_},
        {&decays_, kRunTokens * key_dim_},  {&raw_, (past_ + kRunTokens) * channels_}};
    size_t size = 16;
    for (const auto& array : arrays) size += array.second;
    if (memory.size() < size) memory.resize(size);
    float* next = memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % 64 / sizeof(float);
    for (const auto& array : arrays) *array.first = std::exchange(next, next + array.second);
  }

  BATON_HOT void run(const Span& span, const PagedBytes& source, const PagedBytes& target,
                     const PagedBytes& log) {
    read_state(span.state_from ? &source : nullptr);
    for (int position = span.state_from; position < span.end;) {
      const bool is_new = position >= span.start;
      int stop = std::min(position + kRunTokens, is_new ? span.end : span.start);
      if (position < span.state_to) stop = std::min(stop, span.state_to);
      const int count = stop - position, token = span.first_token + position - span.start;
      for (int i = 0; i < count; ++i) {
        is_new ? read_token(i, token + i) : read_entry(i, log, position + i, count - i <= past_);
        exponentiate(i);
      }
      int column = 0;
      for (; column + 4 * kLanes <= value_dim_; column += 4 * kLanes) {
        is_new ? compute<4>(column, count) : replay<4>(column, count);
      }
      for (; column < value_dim_; column += kLanes) {
        is_new ? compute<1>(column, count) : replay<1>(column, count);
      }
      for (int i = 0; is_new && i < count; ++i) {
        const int64_t at = (int64_t{token + i} * layer_.heads + head_) * value_dim_;
        convert(layer_.out + at, outputs_ + i * stride_, value_dim_);
        if (position >= span.state_to) write_entry(i, log, position + i);
      }
      std::memmove(raw_, raw_ + count * channels_, past_ * channels_ * sizeof(float));
      position = stop;
      if (position == span.state_to) write_state(target);
    }
  }

 private:
  template <typename To, typename From>
  static void convert(To* to, const From* from, int size) {
    for_each_vector(size, [&](int i, auto load, auto store) { store(to + i, load(from + i)); });
  }

  // The log keeps keys and updates in the model's dtype, so a token uses them as a replay will.
  static Floats rounded(Floats x) {
    alignas(64) char memory[kLanes * sizeof(T)];
    store_rounded(reinterpret_cast<T*>(memory), x);
    return load_widened(reinterpret_cast<const T*>(memory));
  }

  int row_offset(int row) const { return row * value_dim_ * sizeof(float); }

  void read_state(const PagedBytes* source) {
    if (!source) {
      std::fill_n(matrix_, key_dim_ * stride_, 0.0f);
      std::fill_n(raw_, past_ * channels_, 0.0f);
      return;
    }
    for (int row = 0; row < key_dim_; ++row) {
      source->read<float>(row_offset(row), matrix_ + row * stride_, value_dim_);
    }
    source->read<T>(row_offset(key_dim_), raw_, past_ * channels_);
  }

  void write_state(const PagedBytes& target) const {
    for (int row = 0; row < key_dim_; ++row) {
      target.write<float>(row_offset(row), matrix_ + row * stride_, value_dim_);
    }
    target.write<T>(row_offset(key_dim_), raw_, past_ * channels_);
  }

  struct EntryOffsets {
    int raw, key, update, log_decay;
  };

  EntryOffsets entry_offsets(int position) const {
    const int slots = layer_.log_tokens, slot = position % slots, bytes = sizeof(T);
    return {slot * channels_ * bytes, (slots * channels_ + slot * key_dim_) * bytes,
            (slots * (channels_ + key_dim_) + slot * value_dim_) * bytes,
            slots * (channels_ + key_dim_ + value_dim_) * bytes + slot * layer_.decay_dim * 4};
  }

  void read_entry(int i, const PagedBytes& log, int position, bool needs_raw) {
    const EntryOffsets at = entry_offsets(position);
    if (needs_raw) log.read<T>(at.raw, raw_ + (past_ + i) * channels_, channels_);
    log.read<T>(at.key, keys_ + i * key_dim_, key_dim_);
    log.read<T>(at.update, values_ + i * stride_, value_dim_);
    log.read<float>(at.log_decay, log_decays_ + i * key_dim_, layer_.decay_dim);
  }

  void write_entry(int i, const PagedBytes& log, int position) const {
    const EntryOffsets at = entry_offsets(position);
    log.write<T>(at.raw, raw_ + (past_ + i) * channels_, channels_);
    log.write<T>(at.key, keys_ + i * key_dim_, key_dim_);
    log.write<T>(at.update, values_ + i * stride_, value_dim_);
    log.write<float>(at.log_decay, log_decays_ + i * key_dim_, layer_.decay_dim);
  }

  // Convolves the channels from `first` of this head, which the weights have from `channel` on.
  void convolve(float* to, int i, const T* input, int first, int channel, int size) {
    const int all_channels = 2 * layer_.key_size + layer_.heads * value_dim_;
    const T* weights = layer_.conv + channel;
    float* taps = raw_ + i * channels_ + first;
    convert(taps + past_ * channels_, input, size);
    for_each_vector(size, [&](int d, auto load, auto store) {
      Floats x = layer_.conv_bias ? load(layer_.conv_bias + channel + d) : Floats{};
      for (int tap = 0; tap <= past_; ++tap) {
        x += load(taps + tap * channels_ + d) * load(weights + tap * all_channels + d);
      }
      store(to + d, x * sigmoid(x));
    });
  }

  float inverse_norm(const float* x) const {
    Floats squares{};
    for_each_vector(key_dim_,
                    [&](int d, auto load, auto) { squares += load(x + d) * load(x + d); });
    return 1 / std::sqrt(sum(squares) + kL2NormEps);
  }

  void read_token(int i, int token) {
    const Layer<T>& layer = layer_;
    const int key_at = key_head_ * key_dim_, value_at = head_ * value_dim_;
    float *query = queries_ + i * key_dim_, *key = keys_ + i * key_dim_;
    convolve(query, i, layer.queries.at(token, key_at), 0, key_at, key_dim_);
    convolve(key, i, layer.keys.at(token, key_at), key_dim_, layer.key_size + key_at, key_dim_);
    convolve(values_ + i * stride_, i, layer.values.at(token, value_at), 2 * key_dim_,
             2 * layer.key_size + value_at, value_dim_);
    const bool is_delta = layer.beta.first;
    const float query_scale = is_delta ? inverse_norm(query) / std::sqrt(float(key_dim_)) : 1;
    const float key_scale = is_delta ? inverse_norm(key) : 1;
    for_each_vector(key_dim_, [&](int d, auto load, auto store) {
      store(query + d, load(query + d) * query_scale);
      store(key + d, rounded(load(key + d) * key_scale));
    });

    const float rate = -std::exp(layer.a_log[head_]);
    for (int d = 0; d < layer.decay_dim; ++d) {
      const int at = head_ * layer.decay_dim + d;
      const float x = float(*layer.decay.at(token, at)) + layer.dt_bias[at];
      const float softplus = x > 20 ? x : std::log1p(std::exp(x));
      strengths_[i] = std::clamp(softplus, layer.min_step, layer.max_step);
      log_decays_[i * key_dim_ + d] = rate * strengths_[i];
    }
    if (is_delta) strengths_[i] = sigmoid(splat(*layer.beta.at(token, head_)))[0];
  }

  void exponentiate(int i) {
    const float* from = log_decays_ + i * key_dim_;
    float* to = decays_ + i * key_dim_;
    if (layer_.decay_dim == 1) {
      std::fill_n(to, key_dim_, exp_nonpositive(splat(*from))[0]);
      return;
    }
    for_each_vector(key_dim_, [&](int d, auto load, auto store) {
      store(to + d, exp_nonpositive(load(from + d)));
    });
  }

  // Applies logged updates to a strip of columns.
  template <int kVectors>
  void replay(int column, int count) {
    const int key_dim = key_dim_, stride = stride_;
    for (int row = 0; row < key_dim; ++row) {
      float* stored = matrix_ + row * stride + column;
      Floats state[kVectors];
      for (int v = 0; v < kVectors; ++v) state[v] = load_floats(stored + v * kLanes);
      for (int i = 0; i < count; ++i) {
        const float decay = decays_[i * key_dim + row], key = keys_[i * key_dim + row];
        const float* update = values_ + i * stride + column;
        for (int v = 0; v < kVectors; ++v) {
          state[v] = state[v] * decay + load_floats(update + v * kLanes) * key;
        }
      }
      for (int v = 0; v < kVectors; ++v) store_floats(stored + v * kLanes, state[v]);
    }
  }

  // Computes new tokens for a strip of columns. Their updates replace their values.
  template <int kVectors>
  void compute(int column, int count) {
    const int key_dim = key_dim_, stride = stride_;
    const float skip = layer_.skip ? layer_.skip[head_] : 0;
    float* strip = matrix_ + column;
    for (int i = 0; i < count; ++i) {
      const float *query = queries_ + i * key_dim, *key = keys_ + i * key_dim;
      const float* decay = decays_ + i * key_dim;
      float *value = values_ + i * stride + column, *out = outputs_ + i * stride + column;
      Floats recalled[kVectors] = {}, update[kVectors], output[kVectors];
      for (int row = 0; layer_.beta.first && row < key_dim; ++row) {
        const float weight = decay[row] * key[row];
        for (int v = 0; v < kVectors; ++v) {
          recalled[v] += load_floats(strip + row * stride + v * kLanes) * weight;
        }
      }
      for (int v = 0; v < kVectors; ++v) {
        output[v] = load_floats(value + v * kLanes) * skip;
        update[v] = rounded((load_floats(value + v * kLanes) - recalled[v]) * strengths_[i]);
        store_floats(value + v * kLanes, update[v]);
      }
      for (int row = 0; row < key_dim; ++row) {
        const float row_decay = decay[row], row_key = key[row], row_query = query[row];
        for (int v = 0; v < kVectors; ++v) {
          float* stored = strip + row * stride + v * kLanes;
          const Floats state = load_floats(stored) * row_decay + update[v] * row_key;
          store_floats(stored, state);
          output[v] += state * row_query;
        }
      }
      for (int v = 0; v < kVectors; ++v) store_floats(out + v * kLanes, output[v]);
    }
  }

  const Layer<T>& layer_;
  const int head_, key_head_, key_dim_, value_dim_, channels_, past_, stride_;
  float* matrix_;  // [key_dim, stride]
  // By position in the run.
  float *values_, *outputs_, *queries_, *keys_, *log_decays_, *decays_;
  float* raw_;                   // the convolution's inputs, after the `past_` before the run
  float strengths_[kRunTokens];  // of the update: beta, or Mamba-2's step
};

template <typename T>
Input<T> input_of(const StridedBuffer& buffer, int64_t tokens, int size) {
  require(buffer.ndim() == 2 && buffer.shape(0) == tokens && buffer.shape(1) == size,
          "shapes differ");
  return {buffer.elements<T>(), buffer.first_stride()};
}

void scan(const Buffer& out, const StridedBuffer& queries, const StridedBuffer& keys,
          const StridedBuffer& values, const StridedBuffer& decay,
          const std::optional<StridedBuffer>& beta, const Buffer& conv,
          const std::optional<Buffer>& conv_bias, const Buffer& a_log, const Buffer& dt_bias,
          const std::optional<Buffer>& skip, const StridedBuffer& cache, const Buffer& block_tables,
          const Buffer& rows, const Buffer& starts, const Buffer& lengths, const Buffer& borders,
          int state_blocks, int log_blocks, int log_tokens, int key_dim, int heads_per_key,
          int first_head, float min_step, float max_step) {
  require(out.ndim() == 2 && keys.ndim() == 2 && conv.ndim() == 2 && cache.ndim() == 4 &&
              block_tables.ndim() == 2 && a_log.size() > 0 && heads_per_key > 0 && first_head >= 0,
          "shapes differ");
  const int64_t tokens = out.shape(0), spans = rows.size(), columns = block_tables.shape(1);
  const int heads = a_log.size(), key_size = keys.shape(1), value_size = out.shape(1);
  const int value_dim = value_size / heads, decay_dim = dt_bias.size() / heads;
  const int page_bytes = cache.shape(2) * cache.shape(3), conv_width = conv.shape(0);
  require(((first_head + heads - 1) / heads_per_key + 1) * key_dim == key_size &&
              (decay_dim == 1 || decay_dim == key_dim) && conv_width > 1 &&
              conv.shape(1) == 2 * key_size + value_size &&
              (!conv_bias || conv_bias->size() == conv.shape(1)) &&
              (!skip || skip->size() == heads) && cache.shape(1) == heads && page_bytes % 4 == 0 &&
              starts.size() > spans && lengths.size() == spans && borders.size() == 2 * spans &&
              2 * state_blocks + log_blocks <= columns,
          "shapes differ");

  std::vector<std::pair<Span, const int32_t*>> work;
  const int32_t *first = starts.elements<int32_t>(), *border = borders.elements<int32_t>();
  for (int64_t i = 0; i < spans; ++i) {
    const int size = first[i + 1] - first[i], end = lengths.elements<int32_t>()[i];
    if (!size) continue;
    const Span span{first[i], end - size, end, border[2 * i], border[2 * i + 1]};
    const int row = rows.elements<int32_t>()[i];
    require(size > 0 && first[i] >= 0 && first[i + 1] <= tokens && 0 <= row &&
                row < block_tables.shape(0),
            "a span is out of range");
    require(0 <= span.state_from && span.state_from <= std::min(span.start, span.state_to) &&
                span.state_to <= end && span.start - span.state_from <= log_tokens &&
                end - span.state_to <= log_tokens,
            "a span's borders are out of its log's reach");
    const int32_t* table = block_tables.elements<int32_t>() + row * columns;
    require(std::all_of(table, table + 2 * state_blocks + log_blocks,
                        [&](int block) { return 0 <= block && block < cache.shape(0); }),
            "a block is outside its pool");
    work.emplace_back(span, table);
  }

  with_type_of(out, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    const int channels = 2 * key_dim + value_dim, bytes = sizeof(T);
    require(4 * key_dim * value_dim + (conv_width - 1) * channels * bytes <=
                    state_blocks * page_bytes &&
                log_tokens * ((channels + key_dim + value_dim) * bytes + 4 * decay_dim) <=
                    log_blocks * page_bytes,
            "a state or a log does not fit its blocks");
    const Layer<T> layer{out.elements<T>(),
                         input_of<T>(queries, tokens, key_size),
                         input_of<T>(keys, tokens, key_size),
                         input_of<T>(values, tokens, value_size),
                         input_of<T>(decay, tokens, heads * decay_dim),
                         beta ? input_of<T>(*beta, tokens, heads) : Input<T>{},
                         conv.elements<T>(),
                         elements_or_null<T>(conv_bias),
                         a_log.elements<float>(),
                         dt_bias.elements<float>(),
                         elements_or_null<float>(skip),
                         heads,
                         key_size,
                         key_dim,
                         value_dim,
                         decay_dim,
                         conv_width,
                         log_tokens,
                         min_step,
                         max_step};
    uint8_t* pool = cache.elements<uint8_t>();
    // By head first, so that each thread's range has a share of every span.
    parallel_for(heads * work.size(), [&](int task) {
      const int head = task / work.size();
      const auto& [span, table] = work[task % work.size()];
      const PagedBytes source{pool + head * page_bytes, table, cache.first_stride(), page_bytes};
      PagedBytes target = source, log = source;
      target.blocks += state_blocks, log.blocks += 2 * state_blocks;
      thread_local std::vector<float> memory;
      HeadScan<T>(layer, head, (first_head + head) / heads_per_key, memory)
          .run(span, source, target, log);
    });
  });
}

template <typename T>
BATON_HOT void gated_norm_group(T* x, const T* gate, const T* weight, int size, float eps,
                                bool gates_first, bool uses_sigmoid) {
  const auto activation = [=](Floats z) { return uses_sigmoid ? sigmoid(z) : z * sigmoid(z); };
  Floats squares{};
  for_each_vector(size, [&](int i, auto load, auto) {
    const Floats y = gates_first ? load(x + i) * activation(load(gate + i)) : load(x + i);
    squares += y * y;
  });
  const float scale = 1 / std::sqrt(sum(squares) / size + eps);
  for_each_vector(size, [&](int i, auto load, auto store) {
    store(x + i, load(x + i) * activation(load(gate + i)) * scale * load(weight + i));
  });
}

void gated_norm(const Buffer& x, const StridedBuffer& gate, const Buffer& weight, float eps,
                int size, bool gates_first, bool uses_sigmoid) {
  require(x.ndim() == 2 && size > 0 && x.shape(1) % size == 0 &&
              (weight.size() == size || weight.size() == x.shape(1)),
          "shapes differ");
  const int width = x.shape(1), weight_size = weight.size();
  with_type_of(x, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    const Input<T> gates = input_of<T>(gate, x.shape(0), width);
    T *outputs = x.elements<T>(), *weights = weight.elements<T>();
    for_each_token(x.shape(0), [&](int64_t token) {
      for (int i = 0; i < width; i += size) {
        gated_norm_group(outputs + token * width + i, gates.at(token, i), weights + i % weight_size,
                         size, eps, gates_first, uses_sigmoid);
      }
    });
  });
}

}  // namespace recurrent
}  // namespace
}  // namespace baton
