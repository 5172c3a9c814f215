// The direct gather for several rows at once: a thread finds the sources of one aligned pack of the
// result, and applies them to ROWS rows.
//
// Chosen for a map whose rows are not staged, because they are too long or it reads little of them.
// Only the sectors that are needed leave DRAM. If the indices rise or come in runs, a warp's loads
// share their lines, and L1 does what shared memory would. Looking up once for all rows keeps the
// table, which may be larger than a row, from taking up the bandwidth of L2.
#include "axes.cuh"
#include "lookups.cuh"

template <class Int, int RANK>
struct ColumnsShape {
  Int packs;
  Int x_step;            // from one index to the next
  Axis<Int> axes[RANK];  // axes[0] counts the packs of a row, and axes[1] is the one that is spread
  Spread<Int> spread;    // over rows that start at the same place within a pack
  Divisor<Int> slice_words;
  Int length, row_words;  // of the result
};

// RAGGED: rows of y do not all start and end on a pack. Their ends are stored word by word.
// SLICES: an index selects more than one word.
template <class Word, class Lookup, class Int, int RANK, int PACK, int ROWS, bool RAGGED,
          bool SLICES>
__global__ void columns(const char* x, char* y, const void* indices,
                        const ColumnsShape<Int, RANK> shape) {
  constexpr int WORD = sizeof(Word);
  const Int thread = (Int)blockIdx.x * (Int)blockDim.x + (Int)threadIdx.x;
  if (thread >= shape.packs) return;
  const auto place = locate(thread, shape.axes);
  const int skew = RAGGED ? ((u64)y + place.y) / WORD % PACK : 0;
  const Int first = place.coordinate[0] * PACK - skew;

  Int sources[PACK];
  bool is_filled[PACK];
  if constexpr (!RAGGED && !SLICES)
    look_up<Lookup>(indices, place.coordinate[0], shape.axes[0].extent.value, sources);
#pragma unroll
  for (int k = 0; k < PACK; ++k) {
    const Int word = RAGGED ? max((Int)0, min(first + k, shape.row_words - 1)) : first + k;
    if constexpr (RAGGED || SLICES) {
      const Int position = SLICES ? shape.slice_words.quotient(word) : word;
      sources[k] = Lookup::at(indices, position, shape.length);
    }
    is_filled[k] = Lookup::FILLS && sources[k] < 0;
    sources[k] =
        sources[k] * shape.x_step + (SLICES ? shape.slice_words.remainder(word) * WORD : 0);
  }

  Pack<Word, PACK> packs[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const char* from = x + (place.x + shape.spread.at(place.coordinate[1], row).x);
#pragma unroll
    for (int k = 0; k < PACK; ++k)
      packs[row].word[k] = is_filled[k] ? Word{} : __ldg((const Word*)(from + sources[k]));
  }

  const bool is_whole = !RAGGED || (first >= 0 && first + PACK <= shape.row_words);
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (!shape.spread.has(place.coordinate[1], row)) return;
    Word* to = (Word*)(y + (place.y + shape.spread.at(place.coordinate[1], row).y)) + first;
    if (is_whole) {
      packs[row].store(to);
    } else {
#pragma unroll
      for (int k = 0; k < PACK; ++k) {
        if (first + k >= 0 && first + k < shape.row_words) to[k] = packs[row].word[k];
      }
    }
  }
}
