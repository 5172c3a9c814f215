// A scatter as a segmented reduction over sorted terms (see sorted_segments.cuh), straight from
// global memory. One thread reduces a chunk from its first term to its last, so no float meets an
// atomic.
//
// It handles every layout, with threads as scatter.cuh describes. If terms share their sources, a
// slab of x can stay in L2.
//
// Task t writes the result of segment t, if that is short. Before that, it takes its turn at the
// listed chunks of the long segments, and writes their partial sums for scatter_finish.cu.
//
// Number:     A number type from epilogues.cuh or reductions.cuh.
// Weight:     The number type of the weights, or Unweighted.
// GROUPS:     The number of axes that count the groups, which may be 0.
// COLUMNS:    Columns that a thread reduces at once.
// BATCH:      Terms whose loads are in flight at once.
// HAS_STARTS: A task is a position of y. Otherwise it is an item, and takes the segment that starts
//             there, if any. Empty segments then have no task.
// HAS_LISTS:  Otherwise a group is so short that a task can add all chunks of its segment itself.
// HAS_SOURCE: `sources` has each item's position in x.
// BY_ITEM:    `weights` are in the order of the items, rather than of the terms.
// BY_COLUMN:  The weights also vary with the column, as those of several attention heads do.
// GATED:      A number is added only if its x_gate ties with its position's y_gate. The gates have
//             the layouts of x and y.
// UPDATES:    y's own values take part.
#include "scatter.cuh"

template <class Word, class Lookup, class Number, class Weight, class Int, int RANK, int GROUPS,
          int COLUMNS, int BATCH, bool HAS_STARTS, bool HAS_LISTS, bool HAS_SOURCE, bool BY_ITEM,
          bool BY_COLUMN, bool GATED, bool UPDATES>
__global__ void scatter(const char* x, char* y, const void* table,
                        const __grid_constant__ ScatterParams<Int, RANK, GROUPS> params,
                        Accumulator<Number, Word>* partials, u32* arrivals, const u32* sources,
                        const char* weights, const char* x_gate, const char* y_gate) {
  using Sums = Accumulator<Number, Word>;
  using WeightBits = typename Weight::Bits;
  const Int thread = (Int)blockIdx.x * (Int)blockDim.x + (Int)threadIdx.x;
  if (thread >= params.threads) return;
  const u32 listed = load_if(HAS_LISTS, (const u32*)((const char*)table + params.counts_at));
  const auto share = params.share_of(thread, COLUMNS << params.round_bits);

  // The columns of the current round. One past the end repeats the first, so that all loads are in
  // flight at once.
  Int first_column;
  const auto start_round = [&](int round) {
    first_column = share.first_column + round * COLUMNS * params.width.value;
    return first_column < params.columns;
  };
  const auto exists = [&](int c) {
    return c == 0 || first_column + c * params.width.value < params.columns;
  };
  const auto column = [&](int c) {
    return first_column + (exists(c) ? c * params.width.value : 0);
  };

  // Reduces the items from `at` to `end`, of the segment for `key`, in the first columns of the
  // round.
  const auto add_terms = [&](auto& totals, Int group, Int key, u32 at, u32 end) {
    constexpr int COUNT = sizeof totals / sizeof(Sums);
    const Lookup sorted(table, group, params);
    const i64 origin = group * params.positions;
    const Offsets<Int> offsets = params.of_group(group);
    // An entry has a term's row of x in its low bits.
    const auto entry_at = [&](u32 item) {
      return load_if(item < end,
                     HAS_SOURCE ? sources + origin + item : (const u32*)(sorted.items + item));
    };
    const auto weights_of = [&](u32 item, Int row) {
      if constexpr (BY_ITEM) return weights + (origin + item) * sizeof(WeightBits);
      if constexpr (HAS_SOURCE) row = sorted.position_at(item);
      return weights + (offsets.z + row * params.weight_step);
    };
    constexpr int FACTORS = BY_COLUMN ? COUNT : 1;  // for each term
    Int from[COUNT], in_weights[FACTORS] = {};
    u32 entries[BATCH];
    Word gates[COUNT];
#pragma unroll
    for (int c = 0; c < COUNT; ++c) {
      const Offsets<Int> of_column = locate(column(c), params.axes);
      from[c] = offsets.x + of_column.x;
      if constexpr (BY_COLUMN) in_weights[c] = of_column.z;
      if constexpr (GATED)
        gates[c] = __ldg((const Word*)(y_gate + params.in_y(group, key, column(c))));
    }
#pragma unroll
    for (int k = 0; k < BATCH; ++k) entries[k] = entry_at(at + k);
    // A batch is added in the iteration after its loads. In the same one, the compiler would start
    // to add before it has issued them all.
    Word terms[BATCH][COUNT], their_gates[BATCH][COUNT];
    WeightBits factors[BATCH][FACTORS] = {};
#pragma unroll 1
    for (u32 loaded = 0;; at += BATCH) {
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
        if (k >= loaded) continue;
#pragma unroll
        for (int c = 0; c < COUNT; ++c) {
          if constexpr (GATED)
            terms[k][c] = gated<Number>(terms[k][c], their_gates[k][c], gates[c]);
          totals[c].add(weighted<Number, Weight>(terms[k][c], factors[k][c % FACTORS]));
        }
      }
      if (at >= end) break;
      loaded = end - at;
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
        if (k > 0 && k >= loaded) continue;
        const Int row = HAS_SOURCE ? entries[k] : sorted.position_of(entries[k]);
#pragma unroll
        for (int c = 0; c < COUNT; ++c) {
          const Int offset = from[c] + row * params.x_step;
          terms[k][c] = __ldg((const Word*)(x + offset));
          if constexpr (GATED) their_gates[k][c] = __ldg((const Word*)(x_gate + offset));
        }
        if constexpr (is_weighted<Weight>) {
          const char* of_term = weights_of(at + k, row);
#pragma unroll
          for (int c = 0; c < FACTORS; ++c)
            factors[k][c] = __ldg((const WeightBits*)(of_term + in_weights[c]));
        }
      }
      // The next entries are looked up while these are on their way.
#pragma unroll
      for (int k = 0; k < BATCH; ++k) entries[k] = entry_at(at + BATCH + k);
    }
  };

  // The task's own segment is looked up first and reduced last, so the two latencies overlap.
  const Int own_group = GROUPS ? params.group_segments.quotient(share.task) : 0;
  Int own_key = share.task - own_group * params.group_segments.value;
  Range own = {};
  if (share.task < params.segments) {
    const Lookup sorted(table, own_group, params);
    if constexpr (HAS_STARTS) {
      own = sorted.segment_of(own_key);
    } else {
      const u32 start = own_key;
      own_key = sorted.key_at(start);
      own = sorted.segment_from(start, own_key, HAS_LISTS ? CHUNK : sorted.positions);
    }
  }

  // A chunk takes long enough as it is, so each of its rounds goes to another task.
#pragma unroll 1
  for (i64 job = share.task; HAS_LISTS && job >> params.round_bits < listed;
       job += params.tasks.value) {
    if (!start_round(job & (1 << params.round_bits) - 1)) continue;
    const Chunk chunk =
        ((const Chunk*)((const char*)table + params.chunks_at))[job >> params.round_bits];
    const Int group = GROUPS ? chunk.group : 0;
    const Lookup sorted(table, group, params);
    const u32 first = chunk.start + CHUNK * chunk.number;
    Sums totals[COLUMNS] = {};
    add_terms(totals, group, GATED ? sorted.key_at(first) : 0, first,
              min(first + CHUNK, chunk.start + chunk.length));
    const u32 slot = sorted.first_slot(1, chunk.start) + chunk.number;
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      if (exists(c)) partials[params.partial(group, slot, column(c))] = totals[c];
    }
    // The first chunk below each count of arrivals zeroes that count, which saves a memset.
#pragma unroll 1
    for (u32 level = 2, number = chunk.number; number % (CHUNK * CHUNK) == 0; ++level) {
      if (sorted.sums_on(level, chunk.length) == 1) break;
      number /= CHUNK;
      const u32 counted = sorted.first_slot(level, chunk.start) + number;
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) arrivals[params.arrival(group, counted, column(c))] = 0;
    }
  }

  if (share.task >= params.segments) return;
  if ((UPDATES || !HAS_STARTS) && own.length() == 0) return;
  if (own.length() > CHUNK) {
    // This goes one column at a time, which leaves registers for the second accumulator.
#pragma unroll 1
    for (int c = 0; !HAS_LISTS && c < COLUMNS << params.round_bits; ++c) {
      first_column = share.first_column + c * params.width.value;
      if (first_column >= params.columns) break;
      Sums total = {};
#pragma unroll 1
      for (u32 at = own.start; at < own.end; at += CHUNK) {
        Sums chunk[1] = {};
        add_terms(chunk, own_group, own_key, at, min(at + CHUNK, own.end));
        total.add(chunk[0]);
      }
      const Int to = params.in_y(own_group, own_key, first_column);
      store_result<UPDATES, false>(y, to, total, own.length(), UPDATES ? *(Word*)(y + to) : Word{});
    }
    return;
  }
#pragma unroll 1
  for (int round = 0; round < 1 << params.round_bits && start_round(round); ++round) {
    const auto in_y = [&](int c) { return params.in_y(own_group, own_key, column(c)); };
    Word before[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) before[c] = UPDATES ? *(Word*)(y + in_y(c)) : Word{};
    Sums totals[COLUMNS] = {};
    add_terms(totals, own_group, own_key, own.start, own.end);
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      if (exists(c)) store_result<UPDATES, true>(y, in_y(c), totals[c], own.length(), before[c]);
    }
  }
}
