// Sums with repeats, straight from global memory: a thread adds up one list, for ROWS words.
//
// It is right for every layout, and at its best where an index selects a long run of bytes, since
// neighbouring threads then share a list and their loads coalesce. Each level of partial sums is a
// launch of its own, which writes to scratch memory.
//
// A map's lists are a table from the host. Those of given indices are SortedSegments on the device.
#include "accumulator.cuh"
#include "axes.cuh"
#include "lookups.cuh"
#include "sorted_segments.cuh"

// cuperm/_planning/kernels/segment_sum.py describes the table.
constexpr u32 OF_PARTIALS = 1u << 31;

// The partial sums are the axes' third array.
template <class Arguments, class Int, int RANK>
struct SegmentSumParams : Arguments {
  Int threads;
  Int x_step, z_step;  // from one entry to the next; the lists' axis has no such strides
  Int first_segment;   // of this launch, in the table; or for SortedSegments lists, its level
  Int units_at;        // in the table, in bytes
  Axis<Int> axes[RANK];
  Spread<Int> spread;
  Int y_step;             // x
  Int group_steps[RANK];  // y
};

// axes[AXIS] counts the lists, and axes[SPREAD] is the one that is spread.
// BATCH:   entries whose loads are in flight at once.
// DEEP:    there are partial sums.
// PARTIAL: y is the scratch memory, and takes the totals as they are.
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
    // the result is most of the traffic, and would flush the lists
    if constexpr (WRITES_PARTIALS) totals[row].store((Sums*)to);
    else if constexpr (BATCH == 1) __stcs((Word*)to, totals[row].rounded());
    else totals[row].store((Word*)to);
  }
}
