// A segmented sum in which few indices repeat, as in the backward pass of a padding. Each thread
// writes one aligned 16-byte vector in each of its rows. It loads most of the vector's terms as one
// contiguous run of x, and then the other terms one by one.
//
// It is chosen when most indices are consecutive. The term that an output takes from the run is the
// first or second of its segment. Those two give the same sum in either order, so the result is
// bitwise equal to that of the other segment_sum kernels.
//
// Number:    A number type from epilogues.cuh.
// ROWS:      Rows per thread.
// UNALIGNED: Some row of y does not start or end on a vector. The ends are stored word by word.
#include "accumulator.cuh"
#include "axes.cuh"
#include "lookups.cuh"

constexpr int BATCH = 4;  // loads of the other terms that are in flight at once

// cuperm/_planning/tables/runs.py describes the table.
template <class Int, int RANK>
struct SegmentSumRunsParams {
  Int threads;           // the number of threads that have work
  Axis<Int> axes[RANK];  // axes[0] counts the vectors of a row, and `spread` applies to axes[1]
  Spread<Int> spread;    // a thread's rows all have the same misalignment
  Int size, others_at;   // words per row of y, and the byte offset of the table's `others`
  Span<Int> x_span;
};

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

  // A total is never -0, so adding a zero does not change its bits.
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
