// The reductions of a scatter, as number types like those of epilogues.cuh, and the arithmetic of
// its weights. Every total starts with all bits zero.
#pragma once
#include "accumulator.cuh"

template <class Number>
struct Mean : Number {};

template <class Number>
constexpr bool is_mean = false;
template <class Number>
constexpr bool is_mean<Mean<Number>> = true;

// A sum whose result has another float type, which also accumulates in float32. With ROUNDS_TERMS,
// each term is rounded to that type before it is added, as if it had been stored in it.
template <class Number, class Result_, bool ROUNDS_TERMS_>
struct Cast : Number {
  using Result = Result_;
  static constexpr bool ROUNDS_TERMS = ROUNDS_TERMS_;
};

template <class Number>
constexpr bool is_cast = false;
template <class Number, class Result, bool ROUNDS_TERMS>
constexpr bool is_cast<Cast<Number, Result, ROUNDS_TERMS>> = true;

template <class Word>
struct Last {
  using Bits = Word;
  using Total = Word;
  static __device__ __forceinline__ Total widen(Bits value) { return value; }
  static __device__ __forceinline__ Total sum(Total, Total later) { return later; }
  static __device__ __forceinline__ Bits round(Total total) { return total; }
};

template <class Number>
constexpr bool is_last = false;
template <class Word>
constexpr bool is_last<Last<Word>> = true;

__device__ __forceinline__ u32 sign_mask(u32 bits) { return (i32)bits >> 31; }
__device__ __forceinline__ u64 sign_mask(u64 bits) { return (i64)bits >> 63; }

// A maximum or a minimum. A total is an unsigned key that rises with the value's rank, so the
// result does not depend on the order of the terms, not even in the payload of a NaN.
//
// MANTISSA: The bits in a float's mantissa, or 0 for an integer.
template <class Bits_, bool IS_SIGNED, int MANTISSA, bool IS_MIN>
struct Extremum {
  using Bits = Bits_;
  using Total = WordOf<(sizeof(Bits) < 4 ? 4 : sizeof(Bits))>;  // with the value in its top bits
  static constexpr int SPARE = 8 * (sizeof(Total) - sizeof(Bits)), TOP = 8 * sizeof(Total) - 1;
  static constexpr Total SIGN = (Total)1 << TOP, ALL = ~Total{} << SPARE;
  // The NaNs below -infinity wrap around to the top, which leaves -infinity at zero.
  static constexpr Total NANS = (((Total)1 << MANTISSA) - 1) << SPARE;
  static constexpr Total FLIPPED = MANTISSA ? IS_MIN * SIGN : IS_SIGNED * SIGN ^ IS_MIN * ALL;

  static __device__ __forceinline__ Total widen(Bits value) {
    const Total bits = (Total)value << SPARE ^ FLIPPED;
    return MANTISSA ? (bits ^ (sign_mask(bits) | SIGN)) - NANS : bits;
  }

  static __device__ __forceinline__ Total sum(Total a, Total b) { return max(a, b); }

  static __device__ __forceinline__ Bits round(Total key) {
    key += NANS;
    return (key ^ (MANTISSA ? (key >> TOP ? SIGN : ALL) : 0) ^ FLIPPED) >> SPARE;
  }
};

template <class Number>
constexpr bool is_extremum = false;
template <class Bits, bool IS_SIGNED, int MANTISSA, bool IS_MIN>
constexpr bool is_extremum<Extremum<Bits, IS_SIGNED, MANTISSA, IS_MIN>> = true;

// Whether two floats are the same maximum or minimum. All NaNs tie, but the two zeros do not.
template <class Bits>
__device__ __forceinline__ bool ties(Bits a, Bits b) {
  constexpr Bits INFINITE = sizeof(Bits) == 4 ? 0xffull << 24 : 0x7ffull << 53;  // without its sign
  return a == b || ((Bits)(a << 1) > INFINITE && (Bits)(b << 1) > INFINITE);
}

// Converts between the totals of float32 and float64.
template <class To, class From>
__device__ __forceinline__ To converted(From total) {
  if constexpr (sizeof(To) > sizeof(From)) return widen_float32(total);
  else if constexpr (sizeof(To) < sizeof(From)) return round_to_float32(total);
  else return total;
}

template <class Element, int LENGTH>
__device__ __forceinline__ constexpr int length_of(const Element (&)[LENGTH]) {
  return LENGTH;
}

// In place of the number type of the weights
struct Unweighted {
  using Bits = u8;
  using Total = void;
};

template <class Weight>
constexpr bool is_weighted = sizeof(typename Weight::Bits) > 1;

// The numbers of a word, each times the weight, and rounded only to the accumulator's type.
template <class Number, class Weight, class Word>
__device__ __forceinline__ auto weighted(Word word, typename Weight::Bits weight) {
  auto products = Accumulator<Number, Word>::of(word);
  if constexpr (is_weighted<Weight>) {
    const auto factor = converted<typename Number::Total>(Weight::widen(weight));
#pragma unroll
    for (int k = 0; k < products.COUNT; ++k)
      products.total[k] = multiply_floats(products.total[k], factor);
  }
  if constexpr (is_cast<Number>) {
    using Result = typename Number::Result;
#pragma unroll
    for (int k = 0; Number::ROUNDS_TERMS && k < products.COUNT; ++k)
      products.total[k] = Result::widen(Result::round(products.total[k]));
  }
  return products;
}

// The result for a position that has `count` terms. If the scatter UPDATES y, the word that was
// there `before` takes part, and the count must not be 0.
template <bool UPDATES, class Number, class Word>
__device__ __forceinline__ Word result_of(Accumulator<Number, Word> totals, u32 count,
                                          Word before) {
  if constexpr (UPDATES) {
    auto own = Accumulator<Number, Word>::of(before);
    own.add(totals);
    return own.rounded();
  }
  if ((is_mean<Number> || is_extremum<Number>) && count == 0) return {};
  if constexpr (is_mean<Number>) {
#pragma unroll
    for (int k = 0; k < totals.COUNT; ++k) totals.total[k] = divide_float(totals.total[k], count);
  }
  return totals.rounded();
}

// Stores such a result, where STREAMS marks it evict-first. The offset is that in an array of
// Numbers, so it is scaled if a Cast changes their size. A Cast that UPDATES keeps their type.
template <bool UPDATES, bool STREAMS, class Number, class Word>
__device__ __forceinline__ void store_result(char* y, i64 offset, Accumulator<Number, Word> totals,
                                             u32 count, Word before) {
  const auto store = [](auto* to, auto word) {
    if constexpr (STREAMS) __stcs(to, word);
    else *to = word;
  };
  if constexpr (is_cast<Number> && !UPDATES) {
    using Bits = typename Number::Result::Bits;
    Vector<Bits, Accumulator<Number, Word>::COUNT> numbers;
#pragma unroll
    for (int k = 0; k < totals.COUNT; ++k) numbers.word[k] = Number::Result::round(totals.total[k]);
    Bits* to = (Bits*)y + (u64)offset / sizeof(typename Number::Bits);
#pragma unroll
    for (int i = 0; i < numbers.ACCESSES; ++i)
      store((typename decltype(numbers)::Access*)to + i, numbers.access[i]);
  } else {
    store((Word*)(y + offset), result_of<UPDATES>(totals, count, before));
  }
}

// Zeroes the numbers of a word wherever the two gates do not tie.
template <class Number, class Word>
__device__ __forceinline__ Word gated(Word word, Word gate, Word other_gate) {
  constexpr int COUNT = Accumulator<Number, Word>::COUNT;
  Vector<typename Number::Bits, COUNT> numbers, a, b;
  numbers.access[0] = word, a.access[0] = gate, b.access[0] = other_gate;
#pragma unroll
  for (int k = 0; k < COUNT; ++k)
    numbers.word[k] = ties(a.word[k], b.word[k]) ? numbers.word[k] : 0;
  return numbers.access[0];
}
