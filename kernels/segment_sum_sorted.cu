// A take's sums over rows in shared memory: a block loads a tile of whole rows, as rows.cu does,
// and a thread adds up one list for ROWS of them.
//
// Chosen when all rows share their indices, and one selects too few bytes for segment_sum.cu's loads
// to coalesce. That kernel still makes the partial sums of long lists beforehand.
#include "sorted_segments.cuh"
#include "staging.cuh"

// The partial sums are the tiles' third array.
template <int RANK>
struct AccumulateTakenShape : SortedShape {
  RowsShape<RANK> rows;
  i64 z_row_stride;
};

template <class Word, class Lookup, class Number, class Item, int RANK, int ROWS>
__global__ void __launch_bounds__(1024)
    segment_sum_sorted(const char* x, char* y, const void* given,
                     const AccumulateTakenShape<RANK> shape, const char* partials) {
  using Sums = Totals<Number, Word>;
  const Tile& tile = shape.rows.tile;
  const auto place = locate<i64>(blockIdx.x, shape.rows.tiles);
  const int rows = min((i64)tile.rows, shape.rows.rows - place.coordinate[0] * tile.rows);
  char* staged = shared_memory() + (tile.x_is_ragged ? ((u64)x + place.x) % 16 : 0);
  load_tile<Word>(x, place.x, rows, staged, threadIdx.y * tile.width + threadIdx.x, tile,
                  shape.rows);
  // Past the tile's end, a thread repeats the last row.
  const auto own = [&](int row) { return min(row * tile.height + (int)threadIdx.y, rows - 1); };
  const Lookup sorted(given, 0, shape);
  const u32 place_mask = (1u << shape.place_bits) - 1, step = tile.slice_words.value;
  wait_for_copies();
  __syncthreads();

#pragma unroll 1
  for (int word = threadIdx.x; word < tile.row_words; word += tile.width) {
    const u32 within = tile.slice_words.remainder(word);
    List list;
    i64 key;
    sorted.whole(tile.slice_words.quotient(word), list, key);
    Sums totals[ROWS] = {};
    if (list.is_of_partials) {
      add_up<Item, 1, true>(totals, nullptr, list.first, list.end, [&](u32 entry, int row) {
        return ((const Sums*)(partials + place.z +
                              own(row) * shape.z_row_stride))[entry * step + within];
      });
    } else {
      add_up<Item, (ROWS < 4 ? 4 : 2), false>(
          totals, (const char*)sorted.items, list.first, list.end, [&](u32 item, int row) {
            return (
                (const Word*)(staged + own(row) * tile.pitch))[(item & place_mask) * step + within];
          });
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
      totals[row].store((Word*)(y + place.y + own(row) * shape.rows.y_row_stride) + word);
  }
}
