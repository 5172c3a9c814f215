// Sums in which few places repeat, as in the backward pass of a padding: a thread writes one
// aligned 16-byte slot, in ROWS rows. It loads most of the slot's terms as one run of x, and then
// the rest.
//
// Chosen when the indices mostly rise one by one. A place's term from the run is its first or its
// second, which add to the same in either order, so the bits are those of the other sums.
#include "axes.cuh"
#include "lookups.cuh"
#include "accumulator.cuh"

constexpr int BATCH = 4;  // of the other terms, whose loads are in flight at once

// cuperm/_planning/kernels/segment_sum_runs.py describes the table.
template <class Int, int RANK>
struct RunsShape {
  Int threads;
  Axis<Int> axes[RANK];  // axes[0] counts the slots of a row, and axes[1] is the one that is spread
  Spread<Int> spread;    // over rows that start at the same place within a slot
  Int size, others_at;
  Span<Int> x_span;
};

// RAGGED: rows of y do not all start and end on a slot. Their ends are stored word by word.
template <class Word, class Lookup, class Number, class Int, int RANK, int ROWS, bool RAGGED>
__global__ void segment_sum_runs(const char* x, char* y, const void* given,
                                const RunsShape<Int, RANK> shape) {
  constexpr int WORD = sizeof(Word), PACK = 16 / WORD;
  const Int thread = (Int)blockIdx.x * (Int)blockDim.x + (Int)threadIdx.x;
  if (thread >= shape.threads) return;
  const auto place = locate(thread, shape.axes);
  const auto row_of = [&](int row) { return shape.spread.at(place.coordinate[1], row); };
  const int skew = RAGGED ? ((u64)y + place.y) / WORD % PACK : 0;
  const char* table = (const char*)Lookup::table(given);
  const uint4 slot =
      __ldg((const uint4*)table + skew * shape.axes[0].extent.value + place.coordinate[0]);
  const u32 *others = (const u32*)(table + shape.others_at), in_run = slot.y, end = slot.w;

  Pack<Word, PACK> runs[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row)
    runs[row] = load_slot<Word>(x, place.x + row_of(row).x + (i32)slot.x * (Int)WORD, shape.x_span);
  u32 entries[BATCH];
  Word terms[ROWS][BATCH];
  const auto fetch = [&](u32 first) {
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      entries[b] = load_if(first + b < end, others + first + b);
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const Word* from = (const Word*)(x + (place.x + row_of(row).x));
        terms[row][b] = load_if(first + b < end, from + entries[b] / PACK);
      }
    }
  };
  fetch(slot.z);

  // A total is never -0, so adding a zero leaves its bits alone.
  Totals<Number, Word> totals[ROWS][PACK] = {};
#pragma unroll
  for (int i = 0; i < ROWS * PACK; ++i) {
    if (in_run >> i % PACK & 1) totals[i / PACK][i % PACK].add(runs[i / PACK].word[i % PACK]);
  }
#pragma unroll 1
  for (u32 first = slot.z; first < end; fetch(first += BATCH)) {
#pragma unroll
    for (int i = 0; i < BATCH * ROWS * PACK; ++i) {
      const int k = i % PACK, row = i / PACK % ROWS, b = i / PACK / ROWS;
      if (entries[b] % PACK == k) totals[row][k].add(terms[row][b]);
    }
  }

  const Int first = place.coordinate[0] * PACK - skew;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (!shape.spread.has(place.coordinate[1], row)) return;
    Word* to = (Word*)(y + (place.y + row_of(row).y)) + first;
    Pack<Word, PACK> sums;
#pragma unroll
    for (int k = 0; k < PACK; ++k) sums.word[k] = totals[row][k].rounded();
    if (!RAGGED || (first >= 0 && first + PACK <= shape.size)) {
      sums.store(to);
    } else {
#pragma unroll
      for (int k = 0; k < PACK; ++k) {
        if (first + k >= 0 && first + k < shape.size) to[k] = sums.word[k];
      }
    }
  }
}
