// A segmented sum (see accumulator.cuh) from global memory: each thread adds up one segment.
//
// It handles every layout. It is fastest where an index selects a long contiguous slice, since
// neighbouring threads then share a segment and their loads coalesce. Each level of partial sums is
// a separate launch, which writes to scratch memory.
//
// The segments are a table that the host built from static indices. scatter.cu serves device
// indices.
//
// Number:          A number type from epilogues.cuh.
// Index:           The type of the segments' entries.
// HAS_PARTIALS:    Some segments are long enough to have partial sums.
// AXIS:            The position in `axes` of the axis that counts the segments.
// SPREAD:          The position in `axes` of the axis that `spread` applies to.
// ROWS:            Words that each thread sums, all with the same segment.
// WRITES_PARTIALS: y is the scratch memory, which takes the accumulators without rounding.
#include "accumulator.cuh"
#include "axes.cuh"
#include "lookups.cuh"

constexpr int BATCH = 4;  // entries whose loads are in flight at once

// This bit of a segment's start says that it adds partial sums. cuperm/_planning/tables/segments.py
// describes the table.
constexpr u32 OF_PARTIALS = 1u << 31;

// In `axes`, z is the partial sums.
template <class Int, int RANK>
struct SegmentSumParams {
  Int threads;         // the number of threads that have work
  Int x_step, z_step;  // the byte strides that entries are multiplied by, which axes[AXIS] omits
  Int first_segment;   // this launch's first segment in the table
  Int units_at;        // the byte offset of the entries in the table
  Axis<Int> axes[RANK];
  Spread<Int> spread;
};

template <class Word, class Lookup, class Number, class Index, bool HAS_PARTIALS, class Int,
          int RANK, int AXIS, int SPREAD, int ROWS, bool WRITES_PARTIALS>
__global__ void segment_sum(const char* x, char* y, const void* indices,
                            const SegmentSumParams<Int, RANK> params, const char* partials) {
  using Sums = Accumulator<Number, Word>;
  const Int thread = (Int)blockIdx.x * (Int)blockDim.x + (Int)threadIdx.x;
  if (thread >= params.threads) return;
  auto location = locate(thread, params.axes);
  const auto spread = [&](int row) { return params.spread.at(location.coordinate[SPREAD], row); };
  const char* table = (const char*)Lookup::table(indices);
  const u32* starts = (const u32*)table + params.first_segment + location.coordinate[AXIS];
  const u32 start = __ldg(starts), end = __ldg(starts + 1) % OF_PARTIALS;
  const char* units = table + params.units_at;

  Sums totals[ROWS] = {};
  if (HAS_PARTIALS && start >= OF_PARTIALS) {
    accumulate<Index, BATCH>(totals, units, start - OF_PARTIALS, end, [&](Int entry, int row) {
      return *(const Sums*)(partials + (location.z + spread(row).z + entry * params.z_step));
    });
  } else {
    accumulate<Index, BATCH>(totals, units, start, end, [&](Int entry, int row) {
      return __ldg((const Word*)(x + (location.x + spread(row).x + entry * params.x_step)));
    });
  }
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (!params.spread.has(location.coordinate[SPREAD], row)) return;
    char* to = y + (location.y + spread(row).y);
    if constexpr (WRITES_PARTIALS) totals[row].store((Sums*)to);
    else totals[row].store((Word*)to);
  }
}
