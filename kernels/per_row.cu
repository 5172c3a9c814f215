// A gather or scatter in which each row has its own device indices. The scattered accesses go to
// shared memory.
//
// It is chosen when the rows and their indices are contiguous. Every index is used once, so a table
// would gain nothing, and the indices are most of the traffic. Each thread therefore moves single
// words, which coalesce at any alignment, in a warp-striped arrangement.
//
// A block handles a tile of whole rows of y, or a part of one row. To gather, it stages the tile of
// x. To scatter, it reads x in order and stages its own part of y. Either way it reads before it
// writes, so if it has whole rows, x and y may be the same array.
//
// ITEMS:     Loads of indices that each thread keeps in flight.
// STACKED:   A tile may hold several rows.
// SLICES:    An index selects more than one word.
// IN_PIECES: A row of x exceeds shared memory and passes through it in pieces, while the block's
//            part of y waits in registers. That reads less from L2 than one sector per word would.
#include "assertions.cuh"
#include "lookups.cuh"
#include "staging.cuh"

// In `rows.tiles`, z is the indices.
template <int RANK>
struct PerRowParams : IndexBounds {
  RowsParams<RANK> rows;
  i64 z_row_stride;                  // bytes from one row's indices to the next's
  FastDivmod<i32> row_words, parts;  // words per row of y, and blocks per tile
  i32 part_words, piece_words;       // words of y per block, and words of x per piece
  i64 bitmap_at;  // the bitmap's byte offset in shared memory, if permutations are asserted
};

// The part of the output that one block writes.
template <class Word, class Lookup, int RANK, bool STACKED, bool SLICES>
struct Part {
  using Entry = typename Lookup::Entry;

  struct Coordinates {
    int row, column, position, within;
  };

  const PerRowParams<RANK>& params;
  const Tile& tile = params.rows.tile;
  const Location<i64, RANK> location =
      locate<i64>(params.parts.quotient(blockIdx.x), params.rows.tiles);
  const int rows =
      STACKED ? min((i64)tile.rows, params.rows.rows - location.coordinate[0] * tile.rows) : 1;
  const int words = rows * tile.row_words;
  const int begin = params.parts.remainder(blockIdx.x) * params.part_words;
  const int end = min(begin + params.part_words, words);
  // To find repeats, the block must see every index that refers to one of its positions.
  static constexpr bool CHECKS_REPEATS = Lookup::ASSERTS && !Lookup::FILLS;
  static_assert(!(CHECKS_REPEATS && SLICES));
  const Bitmap seen{(u32*)(shared_memory() + params.bitmap_at)};

  __device__ __forceinline__ Coordinates split(int word) const {
    const int row = STACKED ? params.row_words.quotient(word) : 0;
    const int column = word - row * tile.row_words;
    const int position = SLICES ? tile.slice_words.quotient(column) : column;
    return {row, column, position, SLICES ? column - position * tile.slice_words.value : 0};
  }

  // Returns the address of an item. Offsets within a tile fit in 32 bits.
  template <class Item>
  static __device__ __forceinline__ Item* in(const void* array, i64 origin, int stride, int row,
                                             int column) {
    if constexpr (!STACKED) return (Item*)((char*)array + origin) + column;
    return (Item*)((char*)array + origin + (row * stride + column * (int)sizeof(Item)));
  }

  __device__ __forceinline__ Entry entry(const void* indices, int word, int limit) const {
    const Coordinates at = split(word);
    return load_if(word < limit,
                   in<const Entry>(indices, location.z, params.z_row_stride, at.row, at.position));
  }

  // Returns the word that an entry selects within its row, or a negative number for a fill.
  __device__ __forceinline__ int column_of(Entry entry, int word) const {
    const int index = Lookup::template position_of<int>(entry, params);
    return SLICES ? index * tile.slice_words.value + split(word).within : index;
  }

  // The result is unused unless the lookup asserts.
  __device__ __forceinline__ bool is_entry_valid(Entry entry, int word) const {
    if constexpr (!CHECKS_REPEATS)
      return Lookup::template position_of<int>(entry, params) != OUT_OF_RANGE;
    return seen.add<Lookup>(entry, split(word).row * tile.row_words, params);
  }

  __device__ __forceinline__ Word* in_y(char* y, int word) const {
    return in<Word>(y, location.y, params.rows.y_row_stride, split(word).row, split(word).column);
  }

  __device__ __forceinline__ char* staging(const char* x) const {
    return shared_memory() + (tile.x_is_unaligned ? ((u64)x + location.x) % 16 : 0);
  }

  // Each of the next three functions returns whether this thread's indices were valid.
  template <int ITEMS>
  __device__ __forceinline__ bool gather(const char* x, char* y, const void* indices) const {
    const int round = ITEMS * blockDim.x;
    Entry entries[ITEMS];
    const auto fetch = [&](int first) {
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) entries[k] = entry(indices, first + k * WARP, end);
    };
    char* staged = staging(x);
    load_tile<Word>(x, location.x, rows, staged, threadIdx.x, tile, params.rows);
    fetch(begin + first_item<ITEMS>());
    if constexpr (CHECKS_REPEATS) seen.clear(words);
    wait_for_copies();
    __syncthreads();
    bool is_valid = true;
#pragma unroll 1
    for (int first = begin + first_item<ITEMS>(); first < end; first += round) {
      Word values[ITEMS];
#pragma unroll
      for (int k = 0, word = first; k < ITEMS; ++k, word += WARP) {
        const int source = column_of(entries[k], word);
        const Word* row = (const Word*)(staged + split(word).row * tile.pitch);
        values[k] = word >= end || (Lookup::FILLS && source < 0) ? Word{} : row[source];
        // Entries past the end are 0, which is in range.
        if (!CHECKS_REPEATS || word < end) is_valid &= is_entry_valid(entries[k], word);
      }
      if (first + round < end) fetch(first + round);
#pragma unroll
      for (int k = 0, word = first; k < ITEMS; ++k, word += WARP)
        store_if(word < end, (char*)in_y(y, word), values[k]);
    }
    return is_valid;
  }

  // Each register holds a source position until its piece has arrived, and then the word itself.
  template <int ITEMS>
  __device__ __forceinline__ bool gather_in_pieces(const char* x, char* y,
                                                   const void* indices) const {
    const int first = begin + first_item<ITEMS>();
    char* staged = staging(x);
    const auto load_piece = [&](int start) {
      Tile piece = tile;
      piece.x_row_words = min(params.piece_words, tile.x_row_words - start);
      load_tile<Word>(x, location.x + start * sizeof(Word), 1, staged, threadIdx.x, piece,
                      params.rows);
    };
    load_piece(0);
    u32 items[ITEMS], waiting = 0;
    bool is_valid = true;
#pragma unroll
    for (int k = 0, word = first; k < ITEMS; ++k, word += WARP) {
      const int source = column_of(entry(indices, word, end), word);
      is_valid &= source != OUT_OF_RANGE;
      items[k] = Lookup::FILLS ? max(source, 0) : source;
      waiting |= (u32)(!Lookup::FILLS || source >= 0) << k;
    }
#pragma unroll 1
    for (int start = 0; start < tile.x_row_words; start += params.piece_words) {
      if (start > 0) {
        __syncthreads();
        load_piece(start);
      }
      wait_for_copies();
      __syncthreads();
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) {
        if (waiting >> k & 1 && items[k] < start + params.piece_words) {
          items[k] = ((const Word*)staged)[items[k] - start];
          waiting ^= 1u << k;
        }
      }
    }
#pragma unroll
    for (int k = 0, word = first; k < ITEMS; ++k, word += WARP)
      store_if(word < end, (char*)in_y(y, word), (Word)items[k]);
    return is_valid;
  }

  template <int ITEMS>
  __device__ __forceinline__ bool scatter(const char* x, char* y, const void* indices) const {
    const int threads = blockDim.x;
    Word* staged = (Word*)shared_memory();
    if constexpr (CHECKS_REPEATS) {
      seen.clear(end - begin);
      __syncthreads();
    }
#pragma unroll 1
    for (int first = first_item<ITEMS>(); first < words; first += ITEMS * threads) {
      Entry entries[ITEMS];
      Word values[ITEMS];
#pragma unroll
      for (int k = 0, word = first; k < ITEMS; ++k, word += WARP) {
        const Coordinates at = split(word);
        entries[k] = entry(indices, word, words);
        values[k] = load_if(word < words, in<const Word>(x, location.x, params.rows.x_row_stride,
                                                         at.row, at.column));
      }
#pragma unroll
      for (int k = 0, word = first; k < ITEMS; ++k, word += WARP) {
        const u32 target = split(word).row * tile.row_words + column_of(entries[k], word) - begin;
        if (word < words && target < end - begin) {
          staged[target] = values[k];
          if (CHECKS_REPEATS && Lookup::unchecked(entries[k], params) < (u64)params.size)
            seen.set(target);
        }
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int first = begin + first_item<ITEMS>(); first < end; first += ITEMS * threads) {
#pragma unroll
      for (int k = 0, word = first; k < ITEMS; ++k, word += WARP)
        store_if(word < end, (char*)in_y(y, word), word < end ? staged[word - begin] : Word{});
    }
    // Only a permutation covers every position.
    return !CHECKS_REPEATS || seen.is_full(end - begin);
  }
};

template <class Word, class Lookup, int RANK, int ITEMS, bool STACKED, bool SLICES, bool IN_PIECES>
__global__ void __launch_bounds__(1024, 1)
    per_row(const char* x, char* y, const void* indices,
            const __grid_constant__ PerRowParams<RANK> params) {
  const Part<Word, Lookup, RANK, STACKED, SLICES> part{params};
  bool is_valid;
  if constexpr (Lookup::SCATTERS) is_valid = part.template scatter<ITEMS>(x, y, indices);
  else if constexpr (IN_PIECES) is_valid = part.template gather_in_pieces<ITEMS>(x, y, indices);
  else is_valid = part.template gather<ITEMS>(x, y, indices);
  assert_indices<Lookup>(is_valid);
}
