// Permutes rows that fit in shared memory: a block loads a tile of whole rows, and gathers from it.
//
// It is chosen when a row is contiguous in both arrays and fits in shared memory. Global memory
// sees only coalesced 16-byte loads and wide stores, and the scattered accesses stay on the chip. A
// block reads its rows before it writes them, so x and y may be the same array.
//
// A tile is a stack of bands. A band is the fewest rows that make a whole number of vectors, so all
// bands have the same access pattern. threadIdx.x selects a vector of the band, and computes its
// sources once, while the tile is still loading. It then applies them to every band that
// threadIdx.y selects.
//
// If there are too few tiles to fill the GPU, gridDim.y blocks load the same tile, and each writes
// a part of it. staging.cuh describes the parameters.
//
// VECTOR:    Words per store.
// COLUMNS:   Vectors of a band whose sources a thread holds at once.
// SLICE:     Words that an index selects, capped at VECTOR. It is 0 instead if an index selects one
//            word and a row has at least a vector; one wide load then fetches a vector's indices.
// UNALIGNED: Some row of y does not start on a vector. A tile is then contiguous in y, and the
//            words before its first aligned vector and after its last are stored one by one.
// TILE:      The members of `Tile`, if the indices are compiled in. Most arithmetic then folds
//            away.
#include "lookups.cuh"
#include "staging.cuh"

// The offset that a fill reads from. It lies past the tile, where there are zeros for every band.
__device__ __forceinline__ int zeros(const Tile& tile) { return tile.rows * tile.pitch + 16; }

// Each of the next three structs finds the byte offsets in the tile of the sources of VECTOR output
// words, from `word` on. `fetch` only starts loading the indices and `resolve` uses them, so that
// the latency can be hidden.

// For rows that are a whole number of vectors. One wide load fetches a vector's indices.
template <class Word, class Index, int VECTOR>
struct AlignedSources {
  Vector<Index, VECTOR> indices;

  __device__ __forceinline__ void fetch(int word, const Index* table, const Tile& tile) {
    indices = indices.load(table + min(word, tile.row_words - VECTOR));
  }

  __device__ __forceinline__ void resolve(int, int (&sources)[VECTOR], const Tile& tile) const {
#pragma unroll
    for (int k = 0; k < VECTOR; ++k) {
      sources[k] = indices.word[k] * sizeof(Word);
      if (is_signed<Index> && indices.word[k] < 0) sources[k] = zeros(tile);
    }
  }
};

// For other rows of at least one vector. A vector may start anywhere, and may end in the next row.
template <class Word, class Index, int VECTOR>
struct UnalignedSources {
  UnalignedVector<Index, VECTOR> covering;

  __device__ __forceinline__ void fetch(int word, const Index* table, const Tile& tile) {
    covering = covering.load(table + tile.length.remainder(word));
  }

  __device__ __forceinline__ void resolve(int word, int (&sources)[VECTOR],
                                          const Tile& tile) const {
    const int row = tile.length.quotient(word),
              left = tile.length.value - tile.length.remainder(word);
    const auto indices = covering.shifted();
#pragma unroll
    for (int k = 0; k < VECTOR; ++k) {
      const int row_start = tile.rows > 1 ? (row + (k >= left)) * tile.pitch : 0;
      sources[k] = row_start + indices.word[k] * sizeof(Word);
      if (is_signed<Index> && indices.word[k] < 0) sources[k] = zeros(tile);
    }
  }
};

// For indices that each select SLICE words (or more, if that is VECTOR), and for very short rows.
template <class Word, class Index, int VECTOR, int SLICE>
struct SliceSources {
  // The most that one vector may touch.
  static constexpr int SLICES = (VECTOR + 2 * SLICE - 2) / SLICE;
  int indices[SLICES];

  __device__ __forceinline__ void fetch(int word, const Index* table, const Tile& tile) {
    const int slice = tile.slice_words.quotient(word);
#pragma unroll
    for (int s = 0; s < SLICES; ++s) indices[s] = __ldg(table + tile.length.remainder(slice + s));
  }

  __device__ __forceinline__ void resolve(int word, int (&sources)[VECTOR],
                                          const Tile& tile) const {
    const int slice = tile.slice_words.quotient(word), skipped = tile.slice_words.remainder(word);
    int starts[SLICES + 1] = {};
#pragma unroll
    for (int s = 0; s < SLICES; ++s) {
      const int column = (indices[s] - s) * tile.slice_words.value + skipped;
      starts[s] = tile.length.quotient(slice + s) * tile.pitch + column * (int)sizeof(Word);
      if (is_signed<Index> && indices[s] < 0) starts[s] = zeros(tile);
    }
    // Word k lies in slice k / SLICE or in the next one, counting from the vector's first slice.
#pragma unroll
    for (int k = 0; k < VECTOR; ++k) {
      const bool in_next = SLICE > 1 && skipped + k % SLICE >= tile.slice_words.value;
      sources[k] = pick(in_next, starts[k / SLICE + 1], starts[k / SLICE]) + k * sizeof(Word);
    }
  }
};

template <class Word, class Index, int VECTOR, int SLICE, bool UNALIGNED>
__device__ __forceinline__ auto make_sources() {
  if constexpr (SLICE > 0) return SliceSources<Word, Index, VECTOR, SLICE>{};
  else if constexpr (UNALIGNED) return UnalignedSources<Word, Index, VECTOR>{};
  else return AlignedSources<Word, Index, VECTOR>{};
}

template <class Word, class Lookup, int RANK, int VECTOR, int COLUMNS, int SLICE, bool UNALIGNED,
          i32... TILE>
__global__ void __launch_bounds__(1024)
    rows(const char* x, char* y, const void* indices, const RowsParams<RANK> params) {
  using Index = typename Lookup::Index;
  const Tile tile = sizeof...(TILE) ? Tile{TILE...} : params.tile;
  __builtin_assume(threadIdx.x < tile.width);
  auto location = locate<i64>(blockIdx.x, params.tiles);
  i64 picked = 0;
  if constexpr (Lookup::PICKS && !Lookup::STACKS) {
    picked = __ldg(Lookup::picks(indices, tile.length.value) + location.z);
    location.x += picked * (tile.slice_words.value * (int)sizeof(Word));
  }
  const auto* table = table_for<Lookup>(indices, location.z, tile.length.value);
  const int rows =
      tile.rows == 1 ? 1 : min((i64)tile.rows, params.rows - location.coordinate[0] * tile.rows);
  const int first_band = tile.height == 1 ? 0 : threadIdx.y;
  const int thread = first_band * tile.width + threadIdx.x;
  char* staged =
      shared_memory() + (tile.x_is_unaligned && !Lookup::STACKS ? ((u64)x + location.x) % 16 : 0);
  Word* out = (Word*)(y + location.y);
  const int words = rows * tile.row_words, band_words = tile.band_rows * tile.row_words;
  const int head = UNALIGNED ? min((int)(-(u64)out / sizeof(Word) % VECTOR), words) : 0;

  // In one pass of the loop below, the block writes COLUMNS steps of each band.
  const int step = tile.width * VECTOR, pass = COLUMNS * step;
  int first = (band_words > pass ? blockIdx.y * pass : 0) + threadIdx.x * VECTOR;
  decltype(make_sources<Word, Index, VECTOR, SLICE, UNALIGNED>()) columns[COLUMNS];
  const auto fetch = [&](int word) {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) columns[c].fetch(head + word + c * step, table, tile);
  };

  if constexpr (Lookup::FILLS) {
    // A slice's words are addressed from its first, so a filled slice needs a vector of zeros.
    constexpr int ZEROS = SLICE > 0 ? VECTOR : 1;
#pragma unroll 1
    for (int i = thread; i / ZEROS * tile.band_rows < rows; i += tile.width * tile.height)
      ((Word*)(staged + zeros(tile) + i / ZEROS * tile.band_rows * tile.pitch))[i % ZEROS] = Word{};
  }
  if constexpr (!Lookup::STACKS) fetch(first);
  if constexpr (Lookup::STACKS) {
    load_picked<Word>(x, location.x, rows, Lookup::picks(indices, tile.length.value) + location.z,
                      params.tiles[0].z_stride != 0, staged, thread, tile, params);
    fetch(first);  // there are no registers to spare any earlier
  } else if (Lookup::FILLS && picked < 0) {
    for (int word = thread; word < tile.x_row_words; word += tile.width * tile.height)
      ((Word*)staged)[word] = Word{};
  } else {
    load_tile<Word>(x, location.x, rows, staged, thread, tile, params);
  }
  wait_for_copies();
  __syncthreads();

#pragma unroll 1
  while (first < band_words) {
    int sources[COLUMNS][VECTOR];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) columns[c].resolve(head + first + c * step, sources[c], tile);
    const int next = band_words > pass ? first + gridDim.y * pass : band_words;
    if (next < band_words) fetch(next);
#pragma unroll 1
    for (int band = first_band; band * tile.band_rows < rows; band += tile.height) {
      const char* from = staged + band * tile.band_rows * tile.pitch;
      Word* to = (Word*)((char*)out + band * tile.band_rows * params.y_row_stride) + head;
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        const int word = first + c * step;
        if (word >= band_words || (UNALIGNED && head + band * band_words + word + VECTOR > words))
          break;
        Vector<Word, VECTOR> vector;
#pragma unroll
        for (int k = 0; k < VECTOR; ++k) vector.word[k] = *(const Word*)(from + sources[c][k]);
        vector.store(to + word);
      }
    }
    first = next;
  }

  if constexpr (UNALIGNED) {
    const int ends = head + (words - head) % VECTOR;
    if (thread < ends && blockIdx.y == 0) {
      const int word = thread < head ? thread : words - (ends - thread);
      SliceSources<Word, Index, 1, 1> single;
      int source[1];
      single.fetch(word, table, tile);
      single.resolve(word, source, tile);
      out[word] = *(const Word*)(staged + source[0]);
    }
  }
}
