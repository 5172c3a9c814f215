// A scatter as a segmented reduction over rows in shared memory. A block loads a tile of whole rows
// as rows.cu does, and each thread reduces one short segment in several of those rows. If there are
// long segments, their partial sums follow, one level after another, in shared memory too.
//
// It is chosen when many rows share their indices, and an index selects too few bytes for the loads
// of scatter.cu to coalesce. Lookup is a SortedSegments that has starts.
//
// Number:    A number type from epilogues.cuh or reductions.cuh.
// ROWS:      Rows per thread.
// LONG_ROWS: Rows per thread in a long segment. With fewer, more lanes share the few chunks of a
// short row. SLICES:    An index selects more than one word. COARSE:    The CSR offsets may be
// coarse. UPDATES:   y's own values take part.
#include "reductions.cuh"
#include "sorted_segments.cuh"
#include "staging.cuh"

// In `rows.tiles`, z counts the groups. All rows of a tile are in one group.
template <int RANK>
struct ScatterRowsParams : SortedParams {
  RowsParams<RANK> rows;
  i32 partials_at;    // their byte offset in shared memory
  i32 partial_words;  // the slots of one row, times the words of a slice
};

template <class Word, class Lookup, class Number, int RANK, int ROWS, int LONG_ROWS, bool SLICES,
          bool COARSE, bool UPDATES>
__global__ void __launch_bounds__(1024)
    scatter_rows(const char* x, char* y, const void* table,
                 const __grid_constant__ ScatterRowsParams<RANK> params) {
  using Sums = Accumulator<Number, Word>;
  using Item = typename Lookup::Item;
  const Tile& tile = params.rows.tile;
  const auto location = locate<i64>(blockIdx.x, params.rows.tiles);
  const int rows = min((i64)tile.rows, params.rows.rows - location.coordinate[0] * tile.rows);
  char* staged = shared_memory() + (tile.x_is_unaligned ? ((u64)x + location.x) % 16 : 0);
  load_tile<Word>(x, location.x, rows, staged, threadIdx.y * tile.width + threadIdx.x, tile,
                  params.rows);
  const Lookup sorted(table, location.z, params);
  const u32 step = SLICES ? tile.slice_words.value : 1;
  const auto slice_of = [&](u32 word) -> u32 {
    return SLICES ? tile.slice_words.quotient(word) : word;
  };

  // The next three take the totals of consecutive rows from `row` on. Rows past the end of the
  // array hold stale words, whose sums are never written.
  const auto add_term = [&](auto& totals, int row, u32 position, u32 within) {
    const char* term = staged + row * tile.pitch + (position * step + within) * sizeof(Word);
#pragma unroll
    for (int k = 0; k < length_of(totals); ++k)
      totals[k].add(*(const Word*)(term + k * tile.pitch));
  };
  // The lanes' items lie apart, so each load is a whole aligned vector of them. The table has room
  // for that past its last item.
  const auto add_terms = [&](auto& totals, int row, int first, int end, u32 within) {
    constexpr int COUNT = 16 / sizeof(Item);
    using Items = Vector<Item, COUNT>;
    int at = first - (int)((u64)(sorted.items + first) % 16 / sizeof(Item));
    Items next = Items::load(sorted.items + at);
#pragma unroll 1
    for (; at < end; at += COUNT) {
      const Items items = next;
      if (at + COUNT < end) next = Items::load(sorted.items + at + COUNT);
#pragma unroll
      for (int k = 0; k < COUNT; ++k) {
        if (at + k >= first && at + k < end)
          add_term(totals, row, sorted.position_of(items.word[k]), within);
      }
    }
  };
  const auto write = [&](auto& totals, int row, u32 count, u32 word) {
    const i64 stride = params.rows.y_row_stride;
    char* to = y + location.y + row * stride + word * sizeof(Word);
    Word before[ROWS];
#pragma unroll
    for (int k = 0; k < length_of(totals); ++k)
      before[k] = load_if(UPDATES && row + k < rows, (const Word*)(to + k * stride));
#pragma unroll
    for (int k = 0; k < length_of(totals); ++k, to += stride)
      store_if(row + k < rows, to, result_of<UPDATES>(totals[k], count, before[k]));
  };

  // A task reduces a chunk of the sums on a level, where level 0 is the terms. It finds that chunk
  // from a slot: for the terms the slot to fill, and otherwise the chunk's first.
  constexpr int SPLIT = ROWS / LONG_ROWS;  // tasks for each word of a slot
  const int first_row = threadIdx.y * ROWS;
  const auto items_per_slot = [](int level) { return 1u << (5 * max(level, 1) - 1); };
  const auto tasks_on = [&](int level) {
    return sorted.positions / items_per_slot(level) * step * SPLIT;
  };
  const auto key_for = [&](int level, u32 task) {
    return sorted.key_at((slice_of(task / SPLIT) + 1) * items_per_slot(level) - 1);
  };
  const auto segment_for = [&](Item key) {
    return key < params.size ? sorted.template segment_of<COARSE>(key) : Range{};
  };
  const auto reduce_long = [&](int level, u32 task, Item key, Range segment) {
    if (segment.length <= 2 * items_per_slot(level)) return;
    const u32 word = task / SPLIT, within = word - slice_of(word) * step;
    const u32 sums = sorted.sums_on(max(level, 1), segment.length);
    u32 number = slice_of(word) - segment.start / items_per_slot(level);
    if (number >= sums || (level > 0 && number % CHUNK)) return;
    const int row = first_row + task % SPLIT * LONG_ROWS;
    Sums* partials = (Sums*)(shared_memory() + params.partials_at) + row * params.partial_words;
    Sums totals[LONG_ROWS] = {};
    if (level == 0) {
      const u32 first = segment.start + CHUNK * number;
      add_terms(totals, row, first, min(first + CHUNK, segment.start + segment.length), within);
    } else {
      const Sums* from = partials + sorted.slots_below(level) * step + word;
#pragma unroll 1
      for (u32 done = 0; done < min(CHUNK, sums - number); ++done, from += step) {
#pragma unroll
        for (int k = 0; k < LONG_ROWS; ++k) totals[k].add(from[k * params.partial_words]);
      }
      if (sums <= CHUNK) return write(totals, row, segment.length, key * step + within);
      number /= CHUNK;
    }
    Sums* to = partials + (sorted.first_slot(level + 1, segment.start) + number) * step + within;
#pragma unroll
    for (int k = 0; k < LONG_ROWS; ++k) to[k * params.partial_words] = totals[k];
  };

  // The table comes from L2, so a segment is looked up two rounds ahead and its first term one
  // round ahead. The first lookups are made while the tile arrives.
  const auto segment_at = [&](u32 word) {
    return sorted.template segment_of<COARSE>(slice_of(min(word, (u32)tile.row_words - 1)));
  };
  const auto first_of = [&](Range segment) {
    return sorted.position_at(min(segment.start, sorted.positions - 1));
  };
  // If there are few tasks for the terms, they run beside the short segments rather than after.
  const bool is_early = tasks_on(0) <= tile.width;
  const Item early_key =
      is_early && threadIdx.x < tasks_on(0) ? key_for(0, threadIdx.x) : params.size;
  Range next = segment_at(threadIdx.x), second = segment_at(threadIdx.x + tile.width);
  const Range early = segment_for(early_key);
  u32 next_position = first_of(next), longest = 0;
  wait_for_copies();
  __syncthreads();
  reduce_long(0, threadIdx.x, early_key, early);

#pragma unroll 1
  for (u32 word = threadIdx.x; word < tile.row_words; word += tile.width) {
    const Range segment = next;
    const u32 position = next_position, within = word - slice_of(word) * step;
    next = second, second = segment_at(word + 2 * tile.width), next_position = first_of(next);
    longest = max(longest, segment.length);
    if (segment.length > CHUNK || (UPDATES && segment.length == 0)) continue;
    Sums totals[ROWS] = {};
    if (segment.length) add_term(totals, first_row, position, within);
    const u32 end = segment.start + segment.length;
    if constexpr (ROWS < 4) {
      if (segment.length > 1) add_terms(totals, first_row, segment.start + 1, end, within);
    } else {
#pragma unroll 1
      for (u32 at = segment.start + 1; at < end; ++at)
        add_term(totals, first_row, sorted.position_at(at), within);
    }
    write(totals, first_row, segment.length, word);
  }

#pragma unroll 1
  for (int level = is_early; __syncthreads_or(longest > 2 * items_per_slot(level)); ++level) {
#pragma unroll 1
    for (u32 task = threadIdx.x; task < tasks_on(level); task += tile.width) {
      const Item key = key_for(level, task);
      reduce_long(level, task, key, segment_for(key));
    }
  }
}
