// Stages a tile of whole rows of x in shared memory, with coalesced 16-byte asynchronous copies. A
// run is a part of the tile that is contiguous in x.
#pragma once
#include "axes.cuh"
#include "ptx.cuh"

// The parameters that do not depend on the batch size.
struct Tile {
  i32 width, height;            // the block's dimensions
  i32 rows, row_words;          // rows per tile, and words per row of y
  i32 pitch;                    // bytes per row in shared memory, equal to x's row stride modulo 16
  i32 band_rows;                // rows per band; see rows.cu
  i32 x_is_dense;               // the whole tile is one run; otherwise each row is a run
  i32 x_is_unaligned;           // some run does not start or end on a multiple of 16 bytes
  FastDivmod<i32> run_vectors;  // the most aligned 16-byte vectors that it takes to cover a run
  FastDivmod<i32> length;       // indices per row
  FastDivmod<i32> slice_words;  // words that one index selects
  i32 x_row_words;              // words per row of x
};

template <int RANK>
struct RowsParams {
  Axis<i64> tiles[RANK];           // counts the tiles; a tile's rows are consecutive along tiles[0]
  i64 rows;                        // rows along that axis, whose last tile may be short
  i64 x_row_stride, y_row_stride;  // in bytes
  Span<i64> x_span;
  Tile tile;
};

// Starts loading the aligned vectors that cover a tile. Every byte keeps its address modulo 16.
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

// Loads a tile whose rows a table picks. Each row is shifted to start on a 16-byte boundary.
// `picks` points to the first row's offset in x, in slices. `pick_step` is 0 if all rows share that
// offset.
template <class Word, int RANK>
__device__ __forceinline__ void load_picked(const char* x, i64 origin, int rows, const i64* picks,
                                            int pick_step, char* staged, int thread,
                                            const Tile& tile, const RowsParams<RANK>& params) {
  constexpr int ITEMS = 4;  // loads in flight per thread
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
