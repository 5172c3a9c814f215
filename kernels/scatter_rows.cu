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

  const auto add_term = [&](Sums(&totals)[ROWS], u32 position, u32 within) {
    const char* term = staged + (position * step + within) * sizeof(Word);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) totals[row].add(*(const Word*)(term + row * tile.pitch));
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
  const auto segment_at = [&](u32 word) {
    return sorted.template segment_of<COARSE>(slice_of(min(word, (u32)tile.row_words - 1)));
  };

  Range next = segment_at(threadIdx.x);
  wait_for_copies();
  __syncthreads();
  u32 longest = 0;
#pragma unroll 1
  for (u32 word = threadIdx.x; word < tile.row_words; word += tile.width) {
    const Range segment = next;
    next = segment_at(word + tile.width);
    longest = max(longest, segment.length);
    if (segment.length > CHUNK || (UPDATES && segment.length == 0)) continue;
    constexpr int BATCH = ROWS < 4 ? 4 : 2;
    Sums totals[ROWS] = {};
#pragma unroll 1
    for (u32 at = segment.start, end = at + segment.length; at < end; at += BATCH) {
      u32 positions[BATCH];
#pragma unroll
      for (int k = 0; k < BATCH; ++k) positions[k] = sorted.position_at(min(at + k, end - 1));
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
        if (k == 0 || at + k < end) add_term(totals, positions[k], word - slice_of(word) * step);
      }
    }
    write(totals, segment.length, word);
  }

  // Each step reduces chunks of the sums on `level`, where level 0 is the terms. A thread finds its
  // chunk from a slot: for the terms it is the slot to fill, and otherwise the chunk's first.
#pragma unroll 1
  for (int level = 0; __syncthreads_or(longest > 1u << 5 * max(level, 1)); ++level) {
    const u32 covered = 1u << (5 * max(level, 1) - 1);  // items per slot
#pragma unroll 1
    for (u32 word = threadIdx.x; word < sorted.positions / covered * step; word += tile.width) {
      const u32 slot = slice_of(word), within = word - slot * step;
      const Item key = sorted.key_at((slot + 1) * covered - 1);
      if (key == params.size) continue;
      const Range segment = sorted.template segment_of<COARSE>(key);
      u32 number = slot - segment.start / covered;
      if (segment.length <= 2 * covered) continue;
      const u32 sums = sorted.sums_on(max(level, 1), segment.length);
      if (number >= sums || (level > 0 && number % CHUNK)) continue;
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
        number /= CHUNK;
      }
      if (level > 0 && sums <= CHUNK) {
        write(totals, segment.length, key * step + within);
        continue;
      }
      Sums* to = partials + (sorted.first_slot(level + 1, segment.start) + number) * step + within;
#pragma unroll
      for (int row = 0; row < ROWS; ++row) to[row * params.partial_words] = totals[row];
    }
  }
}
