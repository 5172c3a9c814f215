// A scatter as a segmented reduction over sorted terms (see sorted_segments.cuh), straight from
// global memory. One thread reduces a chunk from its first term to its last, so no float meets an
// atomic.
//
// It handles every layout. A column is one word of every slice of a group. Neighbouring threads
// take neighbouring columns of the same segment, so their loads coalesce if slices are long. The
// columns are cut into slabs, and the grid goes through all segments of one slab before the next.
// If terms share their sources, a slab of x can then stay in L2.
//
// The first launch writes the results of the short segments, and the sums of the long ones' chunks.
// The second launch FINISHES the long segments, however many levels they have: a thread adds one
// node, and the last of a chunk of threads to store its sum goes on to add that chunk.
//
// Number:     A number type from epilogues.cuh or reductions.cuh.
// Weight:     The number type of the weights, or Unweighted.
// GROUPS:     The number of axes that count the groups, which may be 0.
// COLUMNS:    Columns per thread.
// BATCH:      Terms whose loads are in flight at once.
// HAS_STARTS: A thread is given a position of y. Otherwise it is given an item, and takes the
// segment
//             that starts there, if any. Empty segments then have no thread.
// HAS_SOURCE: `sources` has each item's position in x.
// BY_ITEM:    `weights` are in the order of the items, rather than of the terms.
// GATED:      A number is added only if its x_gate ties with its position's y_gate. The gates have
// the
//             layouts of x and y.
// UPDATES:    y's own values take part.
#include "axes.cuh"
#include "reductions.cuh"
#include "sorted_segments.cuh"

// In `groups`, z is the weights.
template <class Int, int RANK, int GROUPS>
struct ScatterParams : SortedParams {
  Int threads;            // the number of threads that have work
  FastDivmod<Int> width;  // threads per task and slab, and the spacing of a thread's columns
  // Task t takes segment t, and every t-th entry of the list of chunks or nodes.
  FastDivmod<Int> tasks;
  FastDivmod<Int> group_segments;
  Int segments, columns;
  Int slots;  // for the partial sums of one group
  Int x_step, y_step, weight_step;
  Axis<Int> axes[RANK];  // counts the columns
  Axis<Int> groups[GROUPS ? GROUPS : 1];
};

// `partials` is indexed by group, slot and column. So is `arrivals`, but only from level 2 on, with
// the count for each chunk at its first slot.
template <class Word, class Lookup, class Number, class Weight, class Int, int RANK, int GROUPS,
          int COLUMNS, int BATCH, bool HAS_STARTS, bool HAS_SOURCE, bool BY_ITEM, bool GATED,
          bool UPDATES, bool FINISHES>
__global__ void scatter(const char* x, char* y, const void* table,
                        const __grid_constant__ ScatterParams<Int, RANK, GROUPS> params,
                        char* partials, u32* arrivals, const u32* sources, const char* weights,
                        const char* x_gate, const char* y_gate) {
  using Sums = Accumulator<Number, Word>;
  using WeightBits = typename Weight::Bits;
  const Int thread = (Int)blockIdx.x * (Int)blockDim.x + (Int)threadIdx.x;
  if (thread >= params.threads) return;
  const u32 listed = __ldg((const u32*)((const char*)table + params.counts_at) + FINISHES);
  const auto* list =
      (const Chunk*)((const char*)table + (FINISHES ? params.nodes_at : params.chunks_at));
  const Int in_slabs = params.width.quotient(thread), slab = params.tasks.quotient(in_slabs);
  const Int task = in_slabs - slab * params.tasks.value;
  const Int first_column = slab * COLUMNS * params.width.value + params.width.remainder(thread);
  if (first_column >= params.columns) return;

  // A column past the end repeats the first, so that all loads are in flight at once.
  const auto exists = [&](int c) {
    return c == 0 || first_column + c * params.width.value < params.columns;
  };
  const auto column = [&](int c) {
    return first_column + (exists(c) ? c * params.width.value : 0);
  };
  const auto offsets_of = [&](Int group) -> Offsets<Int> {
    if constexpr (GROUPS) return locate(group, params.groups);
    else return {};
  };
  const auto in_y = [&](Int group, Int key, int c) {
    return offsets_of(group).y + key * params.y_step + locate(column(c), params.axes).y;
  };
  const auto partial = [&](i64 group, u32 slot, int c) {
    return (Sums*)partials + (group * params.slots + slot) * params.columns + column(c);
  };
  const auto arrival = [&](const Lookup& sorted, i64 group, u32 slot) {
    const u32 skipped = sorted.slots_below(2);
    return arrivals + (group * (params.slots - skipped) + slot - skipped) * params.columns +
           first_column;
  };

  // Reduces the items from `at` to `end`, of the segment for `key`.
  const auto add_terms = [&](Sums(&totals)[COLUMNS], Int group, Int key, u32 at, u32 end) {
    const Lookup sorted(table, group, params);
    const i64 origin = group * params.positions;
    const Offsets<Int> offsets = offsets_of(group);
    const auto row_at = [&](u32 item) -> Int {
      if (item >= end) return 0;
      return HAS_SOURCE ? __ldg(sources + origin + item) : sorted.position_at(item);
    };
    const auto weight_at = [&](u32 item, Int row) {
      if constexpr (BY_ITEM) return __ldg((const WeightBits*)weights + origin + item);
      if constexpr (HAS_SOURCE) row = sorted.position_at(item);
      return __ldg((const WeightBits*)(weights + (offsets.z + row * params.weight_step)));
    };
    Int from[COLUMNS], rows[BATCH];
    Word gates[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      from[c] = offsets.x + locate(column(c), params.axes).x;
      if constexpr (GATED) gates[c] = __ldg((const Word*)(y_gate + in_y(group, key, c)));
    }
#pragma unroll
    for (int k = 0; k < BATCH; ++k) rows[k] = row_at(at + k);
#pragma unroll 1
    for (; at < end; at += BATCH) {
      Word terms[BATCH][COLUMNS];
      WeightBits factors[BATCH] = {};
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
        if (k > 0 && at + k >= end) continue;
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
          const Int offset = from[c] + rows[k] * params.x_step;
          terms[k][c] = __ldg((const Word*)(x + offset));
          if constexpr (GATED)
            terms[k][c] =
                gated<Number>(terms[k][c], __ldg((const Word*)(x_gate + offset)), gates[c]);
        }
        if constexpr (is_weighted<Weight>) factors[k] = weight_at(at + k, rows[k]);
      }
      // The next rows are looked up while these are on their way.
#pragma unroll
      for (int k = 0; k < BATCH; ++k) rows[k] = row_at(at + BATCH + k);
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
        if (k > 0 && at + k >= end) continue;
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c)
          totals[c].add(weighted<Number, Weight>(terms[k][c], factors[k]));
      }
    }
  };
  const auto write = [&](Sums(&totals)[COLUMNS], Int group, Int key, u32 count) {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      if (exists(c)) write_result<UPDATES, true>(totals[c], count, y + in_y(group, key, c));
    }
  };

  // A thread's own segment is looked up first and reduced last, so the two latencies overlap.
  const Int own_group = GROUPS ? params.group_segments.quotient(task) : 0;
  Int own_key = task - own_group * params.group_segments.value;
  Range own = {};
  if (!FINISHES && task < params.segments) {
    const Lookup sorted(table, own_group, params);
    if constexpr (HAS_STARTS) {
      own = sorted.segment_of(own_key);
    } else {
      const u32 start = own_key;
      own_key = sorted.key_at(start);
      own = sorted.segment_from(start, own_key);
    }
  }

#pragma unroll 1
  for (i64 entry = task; entry < listed; entry += params.tasks.value) {
    const Chunk chunk = list[entry];
    const Int group = GROUPS ? chunk.group : 0;
    const Lookup sorted(table, group, params);
    u32 number = chunk.number;
    if constexpr (FINISHES) {
      static_assert(COLUMNS == 1);
#pragma unroll 1
      for (int level = 1;; ++level) {
        const u32 count = sorted.sums_on(level, chunk.length);
        const u32 first = sorted.first_slot(level, chunk.start) + CHUNK * number;
        const u32 terms = min(CHUNK, count - CHUNK * number);
        if (level > 1 && arrive(arrival(sorted, group, first)) + 1 < terms) break;
        Sums totals[1] = {};
#pragma unroll BATCH
        for (u32 k = 0; k < terms; ++k) totals[0].add(*partial(group, first + k, 0));
        if (count <= CHUNK) {
          write(totals, group, sorted.key_at(chunk.start), chunk.length);
          break;
        }
        *partial(group, sorted.first_slot(level + 1, chunk.start) + number, 0) = totals[0];
        number /= CHUNK;
      }
    } else {
      Sums totals[COLUMNS] = {};
      const u32 first = chunk.start + CHUNK * number;
      add_terms(totals, group, GATED ? sorted.key_at(first) : 0, first,
                min(first + CHUNK, chunk.start + chunk.length));
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        if (exists(c)) *partial(group, sorted.first_slot(1, chunk.start) + number, c) = totals[c];
      }
      // The first chunk below each count of arrivals zeroes that count, which saves a memset.
#pragma unroll 1
      for (int level = 2; number % (CHUNK * CHUNK) == 0; ++level) {
        if (sorted.sums_on(level, chunk.length) == 1) break;
        number /= CHUNK;
        u32* counts = arrival(sorted, group, sorted.first_slot(level, chunk.start) + number);
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) counts[column(c) - first_column] = 0;
      }
    }
  }

  if (FINISHES || task >= params.segments || own.length > CHUNK) return;
  if ((UPDATES || !HAS_STARTS) && own.length == 0) return;
  Sums totals[COLUMNS] = {};
  add_terms(totals, own_group, own_key, own.start, own.start + own.length);
  write(totals, own_group, own_key, own.length);
}
