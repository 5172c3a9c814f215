// A segmented sum over rows in shared memory, for the backward pass of a take. A block loads a tile
// of whole rows as rows.cu does, and each thread adds up one segment in several of those rows.
//
// It is chosen when all rows share their device indices, and an index selects too few bytes for the
// loads of segment_sum.cu to coalesce. That kernel still computes the partial sums of long segments
// beforehand. Lookup is a SortedSegments that has starts.
//
// Number: A number type from epilogues.cuh.
// Item:   The type of the items of sort.cu.
// ROWS:   Rows per thread.
#include "sorted_segments.cuh"
#include "staging.cuh"

// In `rows.tiles`, z is the partial sums.
template <int RANK>
struct SegmentSumSortedParams : SortedParams {
  RowsParams<RANK> rows;
  i64 z_row_stride;  // bytes from one row's partial sums to the next's
};

template <class Word, class Lookup, class Number, class Item, int RANK, int ROWS>
__global__ void __launch_bounds__(1024)
    segment_sum_sorted(const char* x, char* y, const void* indices,
                       const SegmentSumSortedParams<RANK> params, const char* partials) {
  using Sums = Accumulator<Number, Word>;
  const Tile& tile = params.rows.tile;
  const auto location = locate<i64>(blockIdx.x, params.rows.tiles);
  const int rows = min((i64)tile.rows, params.rows.rows - location.coordinate[0] * tile.rows);
  char* staged = shared_memory() + (tile.x_is_unaligned ? ((u64)x + location.x) % 16 : 0);
  load_tile<Word>(x, location.x, rows, staged, threadIdx.y * tile.width + threadIdx.x, tile,
                  params.rows);
  // Past the end of the tile, a thread repeats the last row.
  const auto own = [&](int row) { return min(row * tile.height + (int)threadIdx.y, rows - 1); };
  const Lookup sorted(indices, 0, params);
  const u32 position_mask = (1u << params.position_bits) - 1, step = tile.slice_words.value;
  wait_for_copies();
  __syncthreads();

#pragma unroll 1
  for (int word = threadIdx.x; word < tile.row_words; word += tile.width) {
    const u32 within = tile.slice_words.remainder(word);
    Segment segment;
    i64 key;
    sorted.of_result(tile.slice_words.quotient(word), segment, key);
    Sums totals[ROWS] = {};
    if (segment.of_partials) {
      accumulate<Item, 1, true>(
          totals, nullptr, segment.first, segment.end, [&](u32 entry, int row) {
            return ((const Sums*)(partials + location.z +
                                  own(row) * params.z_row_stride))[entry * step + within];
          });
    } else {
      accumulate<Item, (ROWS < 4 ? 4 : 2), false>(
          totals, (const char*)sorted.items, segment.first, segment.end, [&](u32 item, int row) {
            return ((const Word*)(staged +
                                  own(row) * tile.pitch))[(item & position_mask) * step + within];
          });
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
      totals[row].store((Word*)(y + location.y + own(row) * params.rows.y_row_stride) + word);
  }
}
