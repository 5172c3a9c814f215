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

  // Reduces chunk `number` of a segment's sums on a level, where level 0 is its terms.
  const auto add_chunk = [&](Sums(&totals)[ROWS], int level, Range segment, u32 number,
                             u32 within) {
    if (level == 0) {
      u32 at = segment.start + CHUNK * number;
      const u32 end = min(at + CHUNK, segment.start + segment.length);
      u32 position = at < end ? sorted.position_at(at) : 0;
#pragma unroll 1
      while (at < end) {
        const char* term = staged + (position * step + within) * sizeof(Word);
        if (++at < end) position = sorted.position_at(at);
#pragma unroll
        for (int row = 0; row < ROWS; ++row)
          totals[row].add(*(const Word*)(term + row * tile.pitch));
      }
    } else {
      const u32 first = sorted.first_slot(level, segment.start) + CHUNK * number;
      const u32 end = first + min(CHUNK, sorted.sums_on(level, segment.length) - CHUNK * number);
#pragma unroll 1
      for (u32 slot = first; slot < end; ++slot) {
#pragma unroll
        for (int row = 0; row < ROWS; ++row)
          totals[row].add(partials[row * params.partial_words + slot * step + within]);
      }
    }
  };
  const auto segment_at = [&](u32 word) {
    return word < tile.row_words ? sorted.segment_of(tile.slice_words.quotient(word)) : Range{};
  };

  // The segments are looked up while the tile arrives, to learn whether any is long.
  u32 longest = 0;
#pragma unroll 4
  for (int word = threadIdx.x; word < tile.row_words; word += tile.width)
    longest = max(longest, segment_at(word).length);
  wait_for_copies();
#pragma unroll 1
  for (int level = 1; __syncthreads_or(longest > 1u << 5 * level); ++level) {
    const u32 words = (sorted.positions >> (5 * level - 1)) * step;
#pragma unroll 1
    for (u32 word = threadIdx.x; word < words; word += tile.width) {
      Chunk chunk;
      const auto find = [&](auto key, u32) { return sorted.segment_of(key); };
      if (!sorted.chunk_for(level, tile.slice_words.quotient(word), chunk, find)) continue;
      Sums totals[ROWS] = {};
      add_chunk(totals, level - 1, {chunk.start, chunk.length}, chunk.number,
                tile.slice_words.remainder(word));
#pragma unroll
      for (int row = 0; row < ROWS; ++row)
        partials[row * params.partial_words + sorted.slots_below(level) * step + word] =
            totals[row];
    }
  }

  y += location.y + first_row * params.rows.y_row_stride;
  Range next = segment_at(threadIdx.x);
#pragma unroll 1
  for (int word = threadIdx.x; word < tile.row_words; word += tile.width) {
    const Range segment = next;
    next = segment_at(word + tile.width);
    int level = 0;
    while (segment.length > CHUNK << 5 * level) ++level;
    Sums totals[ROWS] = {};
    add_chunk(totals, level, segment, 0, tile.slice_words.remainder(word));
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      char* to = y + row * params.rows.y_row_stride + word * sizeof(Word);
      if (first_row + row < rows) write_result<UPDATES>(totals[row], segment.length, to);
    }
  }
}
