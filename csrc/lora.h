// Adds each token's LoRA product to a layer's output. baton/kernels/lora.py gives the layout.
#pragma once

#include "gemm.h"

namespace baton {
namespace {
namespace lora {

constexpr int kRanks = 4;  // whose rows are read side by side

// Where one projection's matrices begin in a slot. A is [rank, inputs], and B [rank, outputs].
struct Entry {
  int64_t a, b, rank;
};

// Computes `kCount` elements of x @ A.T.
template <int kCount, typename T>
void shrink(const T* x, const T* a, int inputs, float* out) {
  Floats sums[kCount] = {};
  for_each_vector(inputs, [&](int i, auto load, auto) {
    const Floats values = load(x + i);
    for (int r = 0; r < kCount; ++r) sums[r] += values * load(a + int64_t{r} * inputs + i);
  });
  for (int r = 0; r < kCount; ++r) out[r] = sum(sums[r]);
}

// Adds `kCount` rows of B to `totals`, each times its factor. `totals` has whole vectors.
template <int kCount, typename T>
void expand(const float* factors, const T* b, int outputs, float* totals) {
  for_each_vector(outputs, [&](int i, auto load, auto) {
    Floats total = load_floats(totals + i);
    for (int r = 0; r < kCount; ++r) total += factors[r] * load(b + int64_t{r} * outputs + i);
    store_floats(totals + i, total);
  });
}

template <typename T>
BATON_HOT void add_product(T* out, const T* x, const T* slot, Entry entry, int inputs, int outputs,
                           float* totals) {
  std::fill_n(totals, outputs + kLanes, 0.0f);
  const T *a = slot + entry.a, *b = slot + entry.b;
  float factors[kRanks];
  int64_t r = 0;
  for (; r + kRanks <= entry.rank; r += kRanks) {
    shrink<kRanks>(x, a + r * inputs, inputs, factors);
    expand<kRanks>(factors, b + r * outputs, outputs, totals);
  }
  for (; r < entry.rank; ++r) {
    shrink<1>(x, a + r * inputs, inputs, factors);
    expand<1>(factors, b + r * outputs, outputs, totals);
  }
  for_each_vector(outputs, [&](int i, auto load, auto store) {
    store(out + i, load(out + i) + load_floats(totals + i));
  });
}

void add_lora(const Buffer& out, const Buffer& x, const Buffer& token_slots, const Buffer& weights,
              const Buffer& table, int first_entry, const std::vector<int>& output_sizes) {
  require(x.ndim() == 2 && out.ndim() == 2 && out.shape(0) == x.shape(0) &&
              token_slots.size() >= x.shape(0) && weights.ndim() == 2 && table.ndim() == 3 &&
              table.shape(0) == weights.shape(0) && table.shape(2) == 3,
          "shapes differ");
  const int tokens = x.shape(0), inputs = x.shape(1), projections = output_sizes.size();
  require(first_entry >= 0 && first_entry <= table.shape(1) - projections,
          "the table has no such entries");
  std::vector<int64_t> starts{0};
  for (int size : output_sizes) {
    require(size >= 0, "shapes differ");
    starts.push_back(starts.back() + size);
  }
  const int64_t outputs = starts.back(), slot_size = weights.shape(1);
  require(out.shape(1) == outputs, "shapes differ");

  // The slots and the table change between the replays of a tape.
  const int32_t* slots = token_slots.elements<int32_t>();
  const int64_t* entries = table.elements<int64_t>();
  struct Task {
    int token, projection;
    Entry entry;
  };
  std::vector<Task> tasks;
  for (int token = 0; token < tokens; ++token) {
    require(-1 <= slots[token] && slots[token] < weights.shape(0), "a slot is out of range");
    for (int p = 0; slots[token] >= 0 && p < projections; ++p) {
      const int64_t* fields = entries + 3 * (slots[token] * table.shape(1) + first_entry + p);
      const Entry entry{fields[0], fields[1], fields[2]};
      if (!entry.rank) continue;
      require(0 < entry.rank && entry.rank <= slot_size && entry.a >= 0 && entry.b >= 0 &&
                  entry.a <= slot_size - entry.rank * inputs &&
                  entry.b <= slot_size - entry.rank * output_sizes[p],
              "an adapter's matrix is outside its slot");
      tasks.push_back({token, p, entry});
    }
  }
  with_type_of(x, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    T* to = out.elements<T>();
    const T *from = x.elements<T>(), *matrices = weights.elements<T>();
    if (tasks.empty()) return;
    parallel_for(tasks.size(), [&](int index) {
      const auto [token, p, entry] = tasks[index];
      add_product(to + token * outputs + starts[p], from + int64_t{token} * inputs,
                  matrices + slots[token] * slot_size, entry, inputs, output_sizes[p],
                  thread_scratch<float>(output_sizes[p] + kLanes));
    });
  });
}

}  // namespace lora
}  // namespace
}  // namespace baton
