// Sums in which few places repeat, as in the backward pass of a padding: a thread writes one
// aligned 16-byte slot, in ROWS rows. It loads most of the slot's terms as one run of x, and then
// the rest.
//
// Chosen when the indices mostly rise one by one. A place's term from the run is its first or its
// second, which add to the same in either order, so the bits are those of the other sums.
#include "accumulator.cuh"
#include "axes.cuh"
#include "lookups.cuh"

constexpr int BATCH = 4;  // of the other terms, whose loads are in flight at once

// cuperm/_planning/kernels/segment_sum_runs.py describes the table.
template <class Int, int RANK>
struct SegmentSumRunsParams {
  Int threads;
  Axis<Int> axes[RANK];  // axes[0] counts the slots of a row, and axes[1] is the one that is spread
  Spread<Int> spread;    // over rows that start at the same place within a slot
  Int size, others_at;
  Span<Int> x_span;
};

// UNALIGNED: rows of y do not all start and end on a slot. Their ends are stored word by word.
template <class Word, class Lookup, class Number, class Int, int RANK, int ROWS, bool UNALIGNED>
__global__ void segment_sum_runs(const char* x, char* y, const void* indices,
                                 const SegmentSumRunsParams<Int, RANK> params) {
  constexpr int WORD = sizeof(Word), VECTOR = 16 / WORD;
  const Int thread = (Int)blockIdx.x * (Int)blockDim.x + (Int)threadIdx.x;
  if (thread >= params.threads) return;
  const auto location = locate(thread, params.axes);
  const auto row_of = [&](int row) { return params.spread.at(location.coordinate[1], row); };
  const int misalignment = UNALIGNED ? ((u64)y + location.y) / WORD % VECTOR : 0;
  const char* table = (const char*)Lookup::table(indices);
  const uint4 record = __ldg((const uint4*)table + misalignment * params.axes[0].extent.value +
                             location.coordinate[0]);
  const u32 *others = (const u32*)(table + params.others_at), in_run = record.y, end = record.w;

  Vector<Word, VECTOR> runs[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row)
    runs[row] = load_16_bytes<Word>(x, location.x + row_of(row).x + (i32)record.x * (Int)WORD,
                                    params.x_span);
  u32 entries[BATCH];
  Word terms[ROWS][BATCH];
  const auto fetch = [&](u32 first) {
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      entries[b] = load_if(first + b < end, others + first + b);
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const Word* from = (const Word*)(x + (location.x + row_of(row).x));
        terms[row][b] = load_if(first + b < end, from + entries[b] / VECTOR);
      }
    }
  };
  fetch(record.z);

  // A total is never -0, so adding a zero leaves its bits alone.
  Accumulator<Number, Word> totals[ROWS][VECTOR] = {};
#pragma unroll
  for (int i = 0; i < ROWS * VECTOR; ++i) {
    if (in_run >> i % VECTOR & 1)
      totals[i / VECTOR][i % VECTOR].add(runs[i / VECTOR].word[i % VECTOR]);
  }
#pragma unroll 1
  for (u32 first = record.z; first < end; fetch(first += BATCH)) {
#pragma unroll
    for (int i = 0; i < BATCH * ROWS * VECTOR; ++i) {
      const int k = i % VECTOR, row = i / VECTOR % ROWS, b = i / VECTOR / ROWS;
      if (entries[b] % VECTOR == k) totals[row][k].add(terms[row][b]);
    }
  }

  const Int first = location.coordinate[0] * VECTOR - misalignment;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (!params.spread.has(location.coordinate[1], row)) return;
    Word* to = (Word*)(y + (location.y + row_of(row).y)) + first;
    Vector<Word, VECTOR> sums;
#pragma unroll
    for (int k = 0; k < VECTOR; ++k) sums.word[k] = totals[row][k].rounded();
    if (!UNALIGNED || (first >= 0 && first + VECTOR <= params.size)) {
      sums.store(to);
    } else {
#pragma unroll
      for (int k = 0; k < VECTOR; ++k) {
        if (first + k >= 0 && first + k < params.size) to[k] = sums.word[k];
      }
    }
  }
}
