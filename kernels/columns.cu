// A direct gather for several rows at once. Each thread looks up the sources of one aligned vector
// of a row of y, and loads those from several rows of x.
//
// It is chosen for an index map whose rows are not staged in shared memory, because they are too
// long or little of them is read. Only the sectors that are needed leave DRAM. If the indices
// ascend or come in runs, a warp's loads share cache lines, and L1 does the job of shared memory.
// One lookup serves all of a thread's rows, which keeps the table from using up the bandwidth of
// L2; it may be larger than a row.
//
// VECTOR:    Words per store.
// ROWS:      Rows per thread.
// UNALIGNED: Some row of y does not start or end on a vector. The ends are stored word by word.
// SLICES:    An index selects more than one word.
#include "axes.cuh"
#include "lookups.cuh"

template <class Int, int RANK>
struct ColumnsParams {
  Int vectors;           // the number of threads that have work
  Int x_step;            // x's stride along the indexed axis, in bytes
  Axis<Int> axes[RANK];  // axes[0] counts the vectors of a row, and `spread` applies to axes[1]
  Spread<Int> spread;    // a thread's rows all have the same misalignment
  FastDivmod<Int> slice_words;  // words that one index selects
  Int length, row_words;        // the indices, and the words, in a row of y
};

template <class Word, class Lookup, class Int, int RANK, int VECTOR, int ROWS, bool UNALIGNED,
          bool SLICES>
__global__ void columns(const char* x, char* y, const void* indices,
                        const ColumnsParams<Int, RANK> params) {
  constexpr int WORD = sizeof(Word);
  const Int thread = (Int)blockIdx.x * (Int)blockDim.x + (Int)threadIdx.x;
  if (thread >= params.vectors) return;
  const auto location = locate(thread, params.axes);
  const int misalignment = UNALIGNED ? ((u64)y + location.y) / WORD % VECTOR : 0;
  const Int first = location.coordinate[0] * VECTOR - misalignment;

  Int sources[VECTOR];
  bool is_filled[VECTOR];
  if constexpr (!UNALIGNED && !SLICES)
    look_up<Lookup>(indices, location.coordinate[0], params.axes[0].extent.value, sources);
#pragma unroll
  for (int k = 0; k < VECTOR; ++k) {
    const Int word = UNALIGNED ? max((Int)0, min(first + k, params.row_words - 1)) : first + k;
    if constexpr (UNALIGNED || SLICES) {
      const Int position = SLICES ? params.slice_words.quotient(word) : word;
      sources[k] = Lookup::at(indices, position, params.length);
    }
    is_filled[k] = Lookup::FILLS && sources[k] < 0;
    sources[k] =
        sources[k] * params.x_step + (SLICES ? params.slice_words.remainder(word) * WORD : 0);
  }

  Vector<Word, VECTOR> vectors[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const char* from = x + (location.x + params.spread.at(location.coordinate[1], row).x);
#pragma unroll
    for (int k = 0; k < VECTOR; ++k)
      vectors[row].word[k] = is_filled[k] ? Word{} : __ldg((const Word*)(from + sources[k]));
  }

  const bool is_whole = !UNALIGNED || (first >= 0 && first + VECTOR <= params.row_words);
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (!params.spread.has(location.coordinate[1], row)) return;
    Word* to = (Word*)(y + (location.y + params.spread.at(location.coordinate[1], row).y)) + first;
    if (is_whole) {
      vectors[row].store(to);
    } else {
#pragma unroll
      for (int k = 0; k < VECTOR; ++k) {
        if (first + k >= 0 && first + k < params.row_words) to[k] = vectors[row].word[k];
      }
    }
  }
}
