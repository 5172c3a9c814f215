// A segmented sum over rows in shared memory (see accumulator.cuh). A block loads a tile of whole
// rows as rows.cu does, sums it into an output tile, and stores that.
//
// It is chosen when an input row is contiguous and fits in shared memory, and the entries of its
// segments are scattered. Global memory sees one coalesced read and one coalesced write.
//
// Segments differ in length, so one thread per segment would leave most of a warp idle. The host
// instead packs consecutive segments into groups of 32 entries. A thread fetches one group while
// the tile is still loading, and goes through it without branching, storing a total wherever a
// segment ends. Partial sums stay in shared memory, and each level of them is a separate phase.
//
// Number:    A number type from epilogues.cuh.
// Index:     The type of the segments' entries.
// LEVELS:    Levels of partial sums.
// VECTOR:    Words per store.
// SLICES:    An index selects more than one word.
// FRAGMENTS: A row of x is not contiguous, but consists of several aligned fragments.
#include "accumulator.cuh"
#include "lookups.cuh"
#include "staging.cuh"

template <int RANK>
struct SegmentSumRowsParams {
  RowsParams<RANK> rows;
  i64 fragment_stride;         // bytes from one fragment of a row of x to the next
  FastDivmod<i32> row_words;   // words per row of y
  i32 result_at, partials_at;  // byte offsets in shared memory
  i32 partial_words;           // partial sums per row, in words
  i32 lookahead;               // the number of resident blocks if a tile is one row, or else 0
  FastDivmod<i32> fragment_vectors;  // 16-byte vectors per fragment
};

// One group of segments. cuperm/_planning/tables/segment_groups.py describes the table.
template <class Index>
struct SegmentGroup {
  static constexpr int ENTRIES = 32, IN_PLANE = 16 / sizeof(Index), PLANES = ENTRIES / IN_PLANE;
  static constexpr int HEADER = 8;  // the length of the table's header, in u32

  Vector<u32, 4> planes[PLANES];
  u32 terms, ends, first_segment;

  __device__ __forceinline__ void fetch(const u32* table, int group) {
    const uint4* from = (const uint4*)(table + HEADER) + group;
    const int groups = __ldg(table + HEADER - 1);
#pragma unroll
    for (int p = 0; p < PLANES; ++p) planes[p].access[0] = __ldg(from + p * groups);
    const uint4 flags = __ldg(from + PLANES * groups);
    terms = flags.x, ends = flags.y, first_segment = flags.z;
  }

  __device__ __forceinline__ u32 entry(int k) const {
    const u32 pair = planes[k / IN_PLANE].word[k % IN_PLANE * sizeof(Index) / 4];
    return sizeof(Index) == 4 ? pair : k % 2 ? pair >> 16 : pair & 0xffff;
  }

  // Sums the group's segments. `step` is the stride of both the terms and the totals.
  template <class Sums, class Term, class Result>
  __device__ __forceinline__ void accumulate(const Term* from, Result* to, int step) {
    // The loads are issued ahead in batches, since the compiler cannot move them past the stores.
    constexpr int BATCH = sizeof(Term) <= 4 ? 8 : 32 / sizeof(Term);
#pragma unroll
    for (int k = 0; k < 4 * PLANES; ++k) keep_packed(planes[k / 4].word[k % 4]);
    keep_packed(terms);
    keep_packed(ends);
    Sums total = {};
    to += first_segment * step;
#pragma unroll
    for (int first = 0; first < ENTRIES; first += BATCH) {
      Term batch[BATCH];
#pragma unroll
      for (int k = 0; k < BATCH; ++k) batch[k] = from[entry(first + k) * step];
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
        if (terms >> (first + k) & 1) total.add(batch[k]);
        if (ends >> (first + k) & 1) {
          total.store(to);
          to += step;
          total = {};
        }
      }
    }
  }
};

template <class Word, class Lookup, class Number, class Index, int LEVELS, int RANK, int VECTOR,
          bool SLICES, bool FRAGMENTS>
__global__ void __launch_bounds__(1024)
    segment_sum_rows(const char* x, char* y, const void* indices,
                     const SegmentSumRowsParams<RANK> params) {
  using Sums = Accumulator<Number, Word>;
  const Tile& tile = params.rows.tile;
  const u32* table = (const u32*)Lookup::table(indices);
  const auto location = locate<i64>(blockIdx.x, params.rows.tiles);
  const int rows = min((i64)tile.rows, params.rows.rows - location.coordinate[0] * tile.rows);
  const int thread = threadIdx.x, step = SLICES ? tile.slice_words.value : 1;
  char* staged = shared_memory() + (tile.x_is_unaligned ? ((u64)x + location.x) % 16 : 0);
  Word* result = (Word*)(shared_memory() + params.result_at);
  Sums* partials = (Sums*)(shared_memory() + params.partials_at);

  // Runs one phase. Each array comes with its pitch from one row to the next.
  const auto run = [&](int phase, auto* from, int from_pitch, auto* to, int to_pitch) {
    const u32 begin = __ldg(table + phase), columns = (__ldg(table + phase + 1) - begin) * step;
    const u32 row_step = max(1, min(rows, (int)(tile.width / columns))), tasks = row_step * columns;
    // No barrier precedes phase 1, so it starts with the threads that phase 0 left idle.
    u32 task = phase == 1 ? tile.width - 1 - thread : thread;
    const auto group_of = [&](u32 column) {
      return SLICES ? tile.slice_words.quotient(column) : column;
    };
    SegmentGroup<Index> group;
    group.fetch(table, begin + group_of(task % columns));
    if (phase == 0) wait_for_copies();
    if (phase != 1) __syncthreads();
    while (task < tasks) {
      const int within = task % columns - group_of(task % columns) * step;
#pragma unroll 1
      for (int row = task / columns; row < rows; row += row_step) {
        group.template accumulate<Sums>(from + row * from_pitch + within,
                                        to + row * to_pitch + within, step);
      }
      task += tile.width;
      if (task < tasks) group.fetch(table, begin + group_of(task % columns));
    }
  };

  if constexpr (FRAGMENTS) {
    for (int i = thread; i < rows * tile.run_vectors.value; i += tile.width) {
      const int row = tile.run_vectors.quotient(i), vector = tile.run_vectors.remainder(i);
      const i64 run = row * params.rows.x_row_stride +
                      params.fragment_vectors.quotient(vector) * params.fragment_stride;
      copy_async<16>(staged + row * tile.pitch + 16 * vector,
                     x + location.x + run + 16 * params.fragment_vectors.remainder(vector));
    }
  } else {
    load_tile<Word>(x, location.x, rows, staged, thread, tile, params.rows);
  }
  // Few such blocks fit on an SM, so each keeps DRAM busy by prefetching its successor's row.
  if (params.lookahead && params.lookahead < gridDim.x - blockIdx.x) {
    const char* next = x + locate<i64>(blockIdx.x + params.lookahead, params.rows.tiles).x;
    for (int byte = 128 * thread; byte < tile.x_row_words * (int)sizeof(Word);
         byte += 128 * tile.width)
      prefetch(next + byte);
  }
  const int pitch = tile.pitch / (int)sizeof(Word);
  run(0, (const Word*)staged, pitch, result, tile.row_words);
  if constexpr (LEVELS > 0) {
    run(1, (const Word*)staged, pitch, partials, params.partial_words);
#pragma unroll 1
    for (int level = 2; level <= LEVELS; ++level)
      run(level, partials, params.partial_words, partials, params.partial_words);
    run(LEVELS + 1, partials, params.partial_words, result, tile.row_words);
  }
  __syncthreads();

  // A vector spans two rows only if they are contiguous in y.
  const int words = rows * tile.row_words;
  const auto out = [&](int word) {
    const int row = params.row_words.quotient(word);
    return (Word*)(y + location.y + row * params.rows.y_row_stride) + (word - row * tile.row_words);
  };
#pragma unroll 2
  for (int word = thread * VECTOR; word + VECTOR <= words; word += tile.width * VECTOR)
    ((const Vector<Word, VECTOR>*)(result + word))->store(out(word));
  if (thread < words % VECTOR) *out(words - 1 - thread) = result[words - 1 - thread];
}
