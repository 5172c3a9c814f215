// Brings a tile of whole rows of x into shared memory, in coalesced 16-byte copies.
#pragma once
#include "axes.cuh"
#include "ptx.cuh"

// What does not depend on the batch size.
struct Tile {
  i32 width, height;    // of the block
  i32 rows, row_words;  // a row of y
  i32 pitch;            // of a row in shared memory; equal to its stride in x modulo 16
  i32 band_rows;
  i32 x_is_dense;               // a tile is one run of x; otherwise each row is one
  i32 x_is_unaligned;           // runs do not all start and end on a multiple of 16 bytes
  FastDivmod<i32> run_vectors;  // aligned 16-byte slots that may cover a run
  FastDivmod<i32> length;       // of the indices
  FastDivmod<i32> slice_words;  // that one index selects
  i32 x_row_words;
};

template <int RANK>
struct RowsParams {
  Axis<i64> tiles[RANK];  // a tile's rows are neighbours along tiles[0]
  i64 rows;               // along tiles[0]; the last tile may be short
  i64 x_row_stride, y_row_stride;
  Span<i64> x_span;
  Tile tile;
};

// Starts loading the aligned slots that cover a tile. Every byte keeps its address modulo 16.
template <class Word, int RANK>
__device__ __forceinline__ void load_tile(const char* x, i64 origin, int rows, char* staged,
                                          int thread, const Tile& tile,
                                          const RowsParams<RANK>& params) {
  const int threads = tile.width * tile.height, row_bytes = tile.x_row_words * sizeof(Word);
  const auto load_vector = [&](i64 run, int vector, int run_bytes, char* to) {
    const int within = 16 * vector - (tile.x_is_unaligned ? (int)(((u64)x + run) % 16) : 0);
    if (within >= run_bytes) return;
    if (!tile.x_is_unaligned || params.x_span.contains(run + within, 16)) {
      return copy_async<16>(to + within, x + run + within);
    }
    params.x_span.template copy_part<Word>(to + within, x, run + within);
  };
  if (tile.x_is_dense) {
#pragma unroll 1
    for (int vector = thread; vector < tile.run_vectors.value; vector += threads) {
      load_vector(origin, vector, rows * row_bytes, staged);
    }
  } else {
#pragma unroll 1
    for (int i = thread; i < rows * tile.run_vectors.value; i += threads) {
      const int row = tile.run_vectors.quotient(i), vector = i - row * tile.run_vectors.value;
      load_vector(origin + row * params.x_row_stride, vector, row_bytes, staged + row * tile.pitch);
    }
  }
}

// The same for rows that a table picks, each of which lands at the start of a slot. `picks` has the
// first row's, in steps of a slice; `apart` is 0 if all have that one.
template <class Word, int RANK>
__device__ __forceinline__ void load_picked(const char* x, i64 origin, int rows, const i64* picks,
                                            int pick_step, char* staged, int thread,
                                            const Tile& tile, const RowsParams<RANK>& params) {
  constexpr int ITEMS = 4;  // whose loads are in flight at once
  const int threads = tile.width * tile.height, vectors = rows * tile.run_vectors.value;
#pragma unroll 1
  for (int first = thread; first < vectors; first += ITEMS * threads) {
    i64 picked[ITEMS];
#pragma unroll
    for (int k = 0, i = first; k < ITEMS; ++k, i += threads)
      picked[k] = i < vectors ? __ldg(picks + tile.run_vectors.quotient(i) * pick_step) : -1;
    uint4 loaded[ITEMS] = {};
#pragma unroll
    for (int k = 0, i = first; k < ITEMS; ++k, i += threads) {
      const i64 from = origin + tile.run_vectors.quotient(i) * params.x_row_stride +
                       picked[k] * (tile.slice_words.value * (int)sizeof(Word)) +
                       16 * tile.run_vectors.remainder(i);
      if (!tile.x_is_unaligned) copy_async<16>(staged + 16 * i, x + from, picked[k] >= 0);
      else if (picked[k] >= 0) loaded[k] = load_16_bytes<Word>(x, from, params.x_span).access[0];
    }
#pragma unroll
    for (int k = 0, i = first; k < ITEMS; ++k, i += threads) {
      if (i < vectors && (tile.x_is_unaligned || picked[k] < 0))
        *(uint4*)(staged + 16 * i) = loaded[k];
    }
  }
}
