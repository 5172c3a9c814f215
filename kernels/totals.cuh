// What the kernels for sums with repeats share. Both turn the sum into a gather: each place of the
// result has a list of the places that it adds.
//
// One thread adds a list from its first entry to its last, so there are no atomics, and the bits
// depend on neither the kernel nor the launch. No list is long: a longer one is cut into pieces,
// whose partial sums are the entries of a list on the next level.
#pragma once
#include "finishes.cuh"

// Its entries, or units of them
struct List {
  u32 first, end;
  bool is_of_partials;
};

// Running sums of the numbers in one word.
template <class Number, class Word>
struct Totals {
  using Bits = typename Number::Bits;
  using Total = typename Number::Total;
  static constexpr int COUNT = sizeof(Word) / sizeof(Bits);

  alignas(COUNT * sizeof(Total) < 16 ? COUNT * sizeof(Total) : 16) Total total[COUNT];

  __device__ __forceinline__ void add(Word word) {
    Pack<Bits, COUNT> numbers;
    numbers.access[0] = word;
#pragma unroll
    for (int k = 0; k < COUNT; ++k)
      total[k] = Number::sum(total[k], Number::widen(numbers.word[k]));
  }

  __device__ __forceinline__ void add(const Totals& other) {
#pragma unroll
    for (int k = 0; k < COUNT; ++k) total[k] = Number::sum(total[k], other.total[k]);
  }

  // As a partial sum
  __device__ __forceinline__ void store(Totals* to) const { *to = *this; }

  __device__ __forceinline__ void store(Word* to) const { *to = rounded(); }

  __device__ __forceinline__ Word rounded() const {
    Pack<Bits, COUNT> numbers;
#pragma unroll
    for (int k = 0; k < COUNT; ++k) numbers.word[k] = Number::round(total[k]);
    return numbers.access[0];
  }
};
