// A scatter as a segmented reduction over rows in shared memory. A block loads a tile of whole rows
// as rows.cu does, and each thread reduces one segment in several of those rows. Long segments
// first get their partial sums, one level after another, in shared memory too.
//
// It is chosen when many rows share their indices, and an index selects too few bytes for the loads
// of scatter.cu to coalesce. Lookup is a SortedSegments that has starts.
//
// Number:  A number type from epilogues.cuh or reductions.cuh.
// ROWS:    Rows per thread.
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

template <class Word, class Lookup, class Number, int RANK, int ROWS, bool UPDATES>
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
  const u32 step = tile.slice_words.value;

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
  // Reduces chunk `number` of a segment's partial sums on a level.
  const auto add_partials = [&](Sums(&totals)[ROWS], int level, Range segment, u32 number,
                                u32 within) {
    const u32 first = sorted.first_slot(level, segment.start) + CHUNK * number;
    const u32 end = first + min(CHUNK, sorted.sums_on(level, segment.length) - CHUNK * number);
#pragma unroll 1
    for (u32 slot = first; slot < end; ++slot) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row)
        totals[row].add(partials[row * params.partial_words + slot * step + within]);
    }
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

  // The segment that has a slot of a level is the one with the last item that the slot covers.
  const auto segment_for = [&](int level, u32 word) {
    const u32 covered = 1u << (5 * level - 1),
              last = (tile.slice_words.quotient(word) + 1) * covered - 1;
    if (last >= sorted.positions) return Range{};
    const Item key = sorted.key_at(last);
    return key < params.size ? sorted.segment_of(key) : Range{};
  };
  const auto segment_at = [&](u32 word) {
    return word < tile.row_words ? sorted.segment_of(tile.slice_words.quotient(word)) : Range{};
  };

  // Each loop looks its next segment up early. For the first ones, that is while the tile arrives.
  Range next = segment_at(threadIdx.x), next_long = segment_for(1, threadIdx.x);
  wait_for_copies();
  __syncthreads();
#pragma unroll 1
  for (int level = 1;; next_long = segment_for(++level, threadIdx.x)) {
    const u32 covered = 1u << (5 * level - 1);
    bool has_more = false;
#pragma unroll 1
    for (u32 word = threadIdx.x; word < sorted.positions / covered * step; word += tile.width) {
      const Range segment = next_long;
      next_long = segment_for(level, word + tile.width);
      const u32 number = tile.slice_words.quotient(word) - segment.start / covered;
      if (segment.length <= 2 * covered || number >= sorted.sums_on(level, segment.length))
        continue;
      has_more |= segment.length > 2 * covered * CHUNK;
      const u32 first = segment.start + CHUNK * number, within = tile.slice_words.remainder(word);
      Sums totals[ROWS] = {};
      if (level > 1) add_partials(totals, level - 1, segment, number, within);
      else add_chunk(totals, first, min(first + CHUNK, segment.start + segment.length), within);
#pragma unroll
      for (int row = 0; row < ROWS; ++row)
        partials[row * params.partial_words + sorted.slots_below(level) * step + word] =
            totals[row];
    }
    if (!__syncthreads_or(has_more)) break;
  }

  y += location.y + first_row * params.rows.y_row_stride;
#pragma unroll 1
  for (int word = threadIdx.x; word < tile.row_words; word += tile.width) {
    const Range segment = next;
    next = segment_at(word + tile.width);
    if (UPDATES && segment.length == 0) continue;
    const auto in_y = [&](int row) {
      return y + word * sizeof(Word) + row * params.rows.y_row_stride;
    };
    Word before[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
      before[row] = load_if(UPDATES && first_row + row < rows, (const Word*)in_y(row));
    const u32 within = tile.slice_words.remainder(word), end = segment.start + segment.length;
    Sums totals[ROWS] = {};
    if (segment.length > CHUNK) {
      int level = 1;
      while (sorted.sums_on(level, segment.length) > CHUNK) ++level;
      add_partials(totals, level, segment, 0, within);
    } else {
      constexpr int BATCH = ROWS < 4 ? 4 : 2;
#pragma unroll 1
      for (u32 at = segment.start; at < end; at += BATCH) {
        u32 positions[BATCH];
#pragma unroll
        for (int k = 0; k < BATCH; ++k) positions[k] = sorted.position_at(min(at + k, end - 1));
#pragma unroll
        for (int k = 0; k < BATCH; ++k) {
          if (k == 0 || at + k < end) add_term(totals, positions[k], within);
        }
      }
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
      store_if(first_row + row < rows, in_y(row),
               result_of<UPDATES>(totals[row], segment.length, before[row]));
  }
}
