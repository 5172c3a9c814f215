// Rows staged in shared memory: a block loads a tile of whole rows, then gathers from it.
//
// Chosen when a row is contiguous in both arrays and fits in shared memory. Global memory sees
// only coalesced 16-byte loads and wide stores; the scattered accesses stay on the chip. A block
// reads its rows before it writes them, so x and y may be the same array.
//
// A tile is a stack of bands. A band is the fewest rows that fill a whole number of packs, so all
// bands share one pattern: threadIdx.x picks a pack of the band and works out its sources once,
// while the tile is still in flight, and then applies them to every band that threadIdx.y picks.
//
// With too few tiles to fill the GPU, gridDim.y blocks load the same tile and each writes a part.
#include "lookups.cuh"
#include "staging.cuh"

// The source of a word that is filled: behind the tile, where there are zeros for every band.
__device__ __forceinline__ int zeros(const Tile& tile) { return tile.rows * tile.pitch + 16; }

// Each of these finds the bytes in the tile that VECTOR words of the output, from `word` on, come
// from. `fetch` only starts loading indices and `resolve` uses them, so that the wait can be
// hidden.

// For rows that are whole packs: one wide load has a pack's indices.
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

// For other rows of at least a pack, where a pack starts anywhere and may end in the next row.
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

// For indices that each select SLICE words (or more, if SLICE is VECTOR), and for the shortest
// rows.
template <class Word, class Index, int VECTOR, int SLICE>
struct SliceSources {
  static constexpr int SLICES = (VECTOR + 2 * SLICE - 2) / SLICE;  // that a pack may touch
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
    // Word k lies in slice k / SLICE or the one after it, counted from the pack's first.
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

// VECTOR:    words in a store.
// COLUMNS: packs of a band whose sources a thread holds at once.
// SLICE:   words that an index selects, capped at VECTOR; or 0 if that is one and a row fills a
// pack,
//          when one wide load fetches all of a pack's indices.
// UNALIGNED:  rows of y do not all start on a pack. A tile is then one run of y, and the words
// before
//          its first aligned pack and after its last are stored singly.
// TILE:    the Tile's fields, when the indices are compiled in. Most arithmetic then folds away.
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

  // In one pass, the block writes COLUMNS steps of each band.
  const int step = tile.width * VECTOR, pass = COLUMNS * step;
  int first = (band_words > pass ? blockIdx.y * pass : 0) + threadIdx.x * VECTOR;
  decltype(make_sources<Word, Index, VECTOR, SLICE, UNALIGNED>()) columns[COLUMNS];
  const auto fetch = [&](int word) {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) columns[c].fetch(head + word + c * step, table, tile);
  };

  if constexpr (Lookup::FILLS) {
    constexpr int ZEROS = SLICE > 0 ? VECTOR : 1;  // a slice's words are counted on from its first
#pragma unroll 1
    for (int i = thread; i / ZEROS * tile.band_rows < rows; i += tile.width * tile.height)
      ((Word*)(staged + zeros(tile) + i / ZEROS * tile.band_rows * tile.pitch))[i % ZEROS] = Word{};
  }
  if constexpr (!Lookup::STACKS) fetch(first);
  if constexpr (Lookup::STACKS) {
    load_picked<Word>(x, location.x, rows, Lookup::picks(indices, tile.length.value) + location.z,
                      params.tiles[0].z_stride != 0, staged, thread, tile, params);
    fetch(first);  // only now are there registers to spare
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
