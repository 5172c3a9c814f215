// What the segment_sum kernels and the scatters share. The adjoint of a gather with repeated
// indices is a scatter-add, which they compute as a segmented sum in CSR form: each output position
// has a segment, whose entries are the input positions that it adds.
//
// One thread adds a segment from its first entry to its last, so there are no atomics, and the
// result is bitwise the same for every kernel and launch. No segment is long: a longer one is split
// into pieces, whose partial sums are the entries of a segment on the next level.
#pragma once
#include "epilogues.cuh"

// The running sums of the numbers in one word. Number is a type from epilogues.cuh.
template <class Number, class Word>
struct Accumulator {
  using Bits = typename Number::Bits;
  using Total = typename Number::Total;
  static constexpr int COUNT = sizeof(Word) / sizeof(Bits);

  alignas(COUNT * sizeof(Total) < 16 ? COUNT * sizeof(Total) : 16) Total total[COUNT];

  static __device__ __forceinline__ Accumulator of(Word word) {
    Vector<Bits, COUNT> numbers;
    numbers.access[0] = word;
    Accumulator widened;
#pragma unroll
    for (int k = 0; k < COUNT; ++k) {
      // This shift cancels the one that widens a bfloat16.
      if constexpr (sizeof(Bits) != 2) widened.total[k] = Number::widen(numbers.word[k]);
      else widened.total[k] = Number::widen(numbers.reg[k / 2] >> k % 2 * 16);
    }
    return widened;
  }

  __device__ __forceinline__ void add(Word word) { add(of(word)); }

  __device__ __forceinline__ void add(const Accumulator& other) {
#pragma unroll
    for (int k = 0; k < COUNT; ++k) total[k] = Number::sum(total[k], other.total[k]);
  }

  // Stores a partial sum, which is not rounded.
  __device__ __forceinline__ void store(Accumulator* to) const { *to = *this; }

  __device__ __forceinline__ void store(Word* to) const { *to = rounded(); }

  __device__ __forceinline__ Word rounded() const {
    Vector<Bits, COUNT> numbers;
#pragma unroll
    for (int k = 0; k < COUNT; ++k) numbers.word[k] = Number::round(total[k]);
    return numbers.access[0];
  }
};

constexpr u32 NO_ENTRY = 0xffff;  // pads a unit of 16-bit entries

// Adds one segment for each of ROWS rows, with the loads of BATCH entries in flight at once. A unit
// is one load of the table: a wide entry, or four 16-bit entries. `read(entry, row)` loads a term.
template <class Index, int BATCH, class Sums, int ROWS, class Read>
__device__ __forceinline__ void accumulate(Sums (&totals)[ROWS], const char* units, u32 unit,
                                           u32 end, Read read) {
  constexpr int UNIT = sizeof(Index) == 2 ? 4 : 1;  // entries per load
  using Unit = Vector<Index, UNIT>;
  using Term = decltype(read(0, 0));
#pragma unroll 1
  for (; unit < end; unit += BATCH / UNIT) {
    Term terms[BATCH][ROWS];
#pragma unroll
    for (int u = 0; u < BATCH / UNIT; ++u) {
      const bool exists = u == 0 || unit + u < end;
      const Unit entries = Unit::load((const Unit*)units + unit + (exists ? u : 0));
#pragma unroll
      for (int k = 0; k < UNIT; ++k) {
        const u32 entry = UNIT == 1 ? entries.reg[0] : entries.reg[k / 2] >> k % 2 * 16 & 0xffff;
        const bool is_term = exists && (k == 0 || entry != NO_ENTRY);
        // A total starts at +0, so it is never -0, and adding a zero does not change its bits.
#pragma unroll
        for (int row = 0; row < ROWS; ++row)
          terms[u * UNIT + k][row] = is_term ? read(entry, row) : Term{};
      }
    }
#pragma unroll
    for (int k = 0; k < BATCH; ++k) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) totals[row].add(terms[k][row]);
    }
  }
}
