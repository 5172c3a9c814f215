// A scatter as a segmented reduction over rows in shared memory. A block loads a tile of whole rows
// as rows.cu does, and each thread reduces one short segment in several of those rows. If there are
// long segments, their partial sums follow, one level after another, in shared memory too.
//
// It is chosen when many rows share their indices, and an index selects too few bytes for the loads
// of scatter.cu to coalesce. Lookup is a SortedSegments that has starts.
//
// Number:  A number type from epilogues.cuh or reductions.cuh.
// ROWS:    Rows per thread.
// SLICES:  An index selects more than one word.
// COARSE:  The CSR offsets may be coarse.
// UPDATES: y's own values take part.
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

template <class Word, class Lookup, class Number, int RANK, int ROWS, bool SLICES, bool COARSE,
          bool UPDATES>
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

  // This thread's rows are consecutive. Those past the end of the array hold stale words, whose
  // sums are never written.
  const int first_row = threadIdx.y * ROWS;
  staged += first_row * tile.pitch;
  Sums* partials = (Sums*)(shared_memory() + params.partials_at) + first_row * params.partial_words;

  const auto load_term = [&](Word(&words)[ROWS], u32 position, u32 within) {
    const char* term = staged + (position * step + within) * sizeof(Word);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) words[row] = *(const Word*)(term + row * tile.pitch);
  };
  const auto add_term = [&](Sums(&totals)[ROWS], u32 position, u32 within) {
    Word words[ROWS];
    load_term(words, position, within);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) totals[row].add(words[row]);
  };
  // Reduces a chunk of terms. The lanes' items lie far apart, so each load is a whole aligned
  // vector of them. The table has room for one past its last item.
  const auto add_chunk = [&](Sums(&totals)[ROWS], int first, int end, u32 within) {
    using Items = Vector<Item, 16 / sizeof(Item)>;
    constexpr int COUNT = 16 / sizeof(Item);
    int at = first - (int)((u64)(sorted.items + first) % 16 / sizeof(Item));
    Items next = Items::load(sorted.items + at);
#pragma unroll 1
    for (; at < end; at += COUNT) {
      const Items items = next;
      if (at + COUNT < end) next = Items::load(sorted.items + at + COUNT);
#pragma unroll
      for (int k = 0; k < COUNT; ++k) {
        if (at + k >= first && at + k < end)
          add_term(totals, sorted.position_of(items.word[k]), within);
      }
    }
  };

  y += location.y + first_row * params.rows.y_row_stride;
  const auto write = [&](Sums(&totals)[ROWS], u32 count, u32 word) {
    char* to = y + word * sizeof(Word);
    Word before[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
      before[row] = load_if(UPDATES && first_row + row < rows,
                            (const Word*)(to + row * params.rows.y_row_stride));
#pragma unroll
    for (int row = 0; row < ROWS; ++row, to += params.rows.y_row_stride)
      store_if(first_row + row < rows, to, result_of<UPDATES>(totals[row], count, before[row]));
  };

  // A thread finds its chunk of the sums on a level, where level 0 is the terms, from a slot. For
  // the terms that is the slot to fill, and otherwise the chunk's first.
  const auto items_per_slot = [](int level) { return 1u << (5 * max(level, 1) - 1); };
  const auto slot_words = [&](int level) {
    return sorted.positions / items_per_slot(level) * step;
  };
  const auto key_for = [&](int level, u32 word) {
    return sorted.key_at((slice_of(word) + 1) * items_per_slot(level) - 1);
  };
  const auto segment_for = [&](Item key) {
    return key < params.size ? sorted.template segment_of<COARSE>(key) : Range{};
  };
  const auto reduce_long = [&](int level, u32 word, Item key, Range segment) {
    if (segment.length <= 2 * items_per_slot(level)) return;
    const u32 within = word - slice_of(word) * step,
              sums = sorted.sums_on(max(level, 1), segment.length);
    u32 number = slice_of(word) - segment.start / items_per_slot(level);
    if (number >= sums || (level > 0 && number % CHUNK)) return;
    Sums totals[ROWS] = {};
    if (level == 0) {
      const u32 first = segment.start + CHUNK * number;
      add_chunk(totals, first, min(first + CHUNK, segment.start + segment.length), within);
    } else {
      const Sums* from = partials + sorted.slots_below(level) * step + word;
#pragma unroll 1
      for (u32 k = 0; k < min(CHUNK, sums - number); ++k, from += step) {
#pragma unroll
        for (int row = 0; row < ROWS; ++row) totals[row].add(from[row * params.partial_words]);
      }
      if (sums <= CHUNK) return write(totals, segment.length, key * step + within);
      number /= CHUNK;
    }
    Sums* to = partials + (sorted.first_slot(level + 1, segment.start) + number) * step + within;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) to[row * params.partial_words] = totals[row];
  };

  // The table comes from L2, so a segment is looked up two rounds ahead and its first term one
  // round ahead. The first lookups are made while the tile arrives.
  const auto segment_at = [&](u32 word) {
    return sorted.template segment_of<COARSE>(slice_of(min(word, (u32)tile.row_words - 1)));
  };
  const auto first_of = [&](Range segment) {
    return sorted.position_at(min(segment.start, sorted.positions - 1));
  };
  // If there are few slots, their chunks are reduced beside the short segments rather than after
  // them.
  const bool is_early = slot_words(0) <= tile.width;
  const Item early_key =
      is_early && threadIdx.x < slot_words(0) ? key_for(0, threadIdx.x) : params.size;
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
    constexpr int BATCH = ROWS < 4 ? 4 : ROWS < 8 ? 2 : 1;
    Sums totals[ROWS] = {};
    if (segment.length) add_term(totals, position, within);
#pragma unroll 1
    for (u32 at = segment.start + 1, end = segment.start + segment.length; at < end; at += BATCH) {
      Word terms[BATCH][ROWS];
#pragma unroll
      for (int k = 0; k < BATCH; ++k)
        load_term(terms[k], sorted.position_at(min(at + k, end - 1)), within);
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
          if (k == 0 || at + k < end) totals[row].add(terms[k][row]);
        }
      }
    }
    write(totals, segment.length, word);
  }

#pragma unroll 1
  for (int level = is_early; __syncthreads_or(longest > 2 * items_per_slot(level)); ++level) {
#pragma unroll 1
    for (u32 word = threadIdx.x; word < slot_words(level); word += tile.width) {
      const Item key = key_for(level, word);
      reduce_long(level, word, key, segment_for(key));
    }
  }
}
