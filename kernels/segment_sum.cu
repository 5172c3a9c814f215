// A segmented sum (see accumulator.cuh) from global memory: each thread adds up one segment.
//
// It handles every layout. It is fastest where an index selects a long contiguous slice, since
// neighbouring threads then share a segment and their loads coalesce. Each level of partial sums is
// a separate launch, which writes to scratch memory.
//
// For static indices, the segments are a table that the host built. For device indices, Lookup is a
// SortedSegments.
//
// Number:          A number type from epilogues.cuh.
// Index:           The type of the segments' entries.
// HAS_PARTIALS:    Some segments are long enough to have partial sums.
// AXIS:            The position in `axes` of the axis that counts the segments.
// SPREAD:          The position in `axes` of the axis that `spread` applies to.
// ROWS:            Words that each thread sums, all with the same segment.
// WRITES_PARTIALS: y is the scratch memory, which takes the accumulators without rounding.
// BATCH:           Entries whose loads are in flight at once.
#include "accumulator.cuh"
#include "axes.cuh"
#include "lookups.cuh"
#include "sorted_segments.cuh"

// This bit of a segment's start says that it adds partial sums. cuperm/_planning/tables/segments.py
// describes the table.
constexpr u32 OF_PARTIALS = 1u << 31;

// In `axes`, z is the partial sums.
template <class Arguments, class Int, int RANK>
struct SegmentSumParams : Arguments {
  Int threads;         // the number of threads that have work
  Int x_step, z_step;  // the byte strides that entries are multiplied by, which axes[AXIS] omits
  Int first_segment;   // this launch's first segment in the table; for SortedSegments, its level
  Int units_at;        // the byte offset of the entries in the table
  Axis<Int> axes[RANK];
  Spread<Int> spread;
  Int y_step;             // for SortedSegments without starts, the byte stride of a key in y
  Int group_steps[RANK];  // for SortedSegments, each axis's stride in groups of rows
};

template <class Word, class Lookup, class Number, class Index, bool HAS_PARTIALS, class Int,
          int RANK, int AXIS, int SPREAD, int ROWS, bool WRITES_PARTIALS, int BATCH>
__global__ void segment_sum(const char* x, char* y, const void* indices,
                            const SegmentSumParams<typename Lookup::Arguments, Int, RANK> params,
                            const char* partials) {
  using Sums = Accumulator<Number, Word>;
  const Int thread = (Int)blockIdx.x * (Int)blockDim.x + (Int)threadIdx.x;
  if (thread >= params.threads) return;
  auto location = locate(thread, params.axes);
  const auto spread = [&](int row) { return params.spread.at(location.coordinate[SPREAD], row); };
  const char* units;
  Segment segment;
  u32 entry_mask = ~0u;
  if constexpr (Lookup::IS_TABLE) {
    const u32* starts =
        (const u32*)Lookup::table(indices) + params.first_segment + location.coordinate[AXIS];
    const u32 start = __ldg(starts);
    units = (const char*)Lookup::table(indices) + params.units_at;
    segment = {HAS_PARTIALS ? start % OF_PARTIALS : start, __ldg(starts + 1) % OF_PARTIALS,
               start >= OF_PARTIALS};
  } else {
    Int group = 0;
#pragma unroll
    for (int a = 0; a < RANK; ++a) group += location.coordinate[a] * params.group_steps[a];
    const Lookup sorted(indices, group, params);
    units = (const char*)sorted.items, entry_mask = (1u << params.position_bits) - 1;
    i64 key = 0;
    if (!(WRITES_PARTIALS
              ? sorted.of_partial_sum(params.first_segment, location.coordinate[AXIS], segment)
              : sorted.of_result(location.coordinate[AXIS], segment, key)))
      return;
    location.y += key * params.y_step;
  }

  Sums totals[ROWS] = {};
  if (HAS_PARTIALS && segment.of_partials) {
    accumulate<Index, BATCH, !Lookup::IS_TABLE>(
        totals, units, segment.first, segment.end, [&](Int entry, int row) {
          return *(const Sums*)(partials + (location.z + spread(row).z + entry * params.z_step));
        });
  } else {
    accumulate<Index, BATCH, false>(
        totals, units, segment.first, segment.end, [&](u32 entry, int row) {
          const Int along = (Int)(entry & entry_mask) * params.x_step;
          return __ldg((const Word*)(x + (location.x + spread(row).x + along)));
        });
  }
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (!params.spread.has(location.coordinate[SPREAD], row)) return;
    char* to = y + (location.y + spread(row).y);
    // Where BATCH is 1, the output is most of the traffic, and a normal store would evict the
    // segments from the cache.
    if constexpr (WRITES_PARTIALS) totals[row].store((Sums*)to);
    else if constexpr (BATCH == 1) __stcs((Word*)to, totals[row].rounded());
    else totals[row].store((Word*)to);
  }
}
