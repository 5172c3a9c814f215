// Converts device indices, which may hold any values, into a plain table (see lookups.cuh).
//
// Each thread writes one entry, which is either in bounds or -1 for a fill. If there are several
// rows of indices, each becomes a section of the table, as `Sectioned` reads it.
//
// Word:       The type of the table's entries.
// INVERSE:    Builds the inverse permutation. That is a scatter, so if an index repeats, some
//             entries keep the values that they had.
// HAS_BITMAP: All threads assert the permutation together, with a bitmap in memory that a later
//             launch needs zeroed anyway.
#include "assertions.cuh"
#include "axes.cuh"
#include "lookups.cuh"

template <int RANK>
struct BuildPlainParams : IndexBounds {
  i64 count;             // the number of indices in all rows
  i64 bitmap_at;         // the bitmap's byte offset in `zeroed`
  Axis<i64> axes[RANK];  // the first runs along a row; the others lead to rows and their sections
};

template <class Word, class Lookup, int RANK, bool INVERSE, bool HAS_BITMAP>
__global__ void __launch_bounds__(1024)
    build_plain(const char* indices, char* table, const void*, const BuildPlainParams<RANK> params,
                char* zeroed) {
  constexpr int CHECKING = HAS_BITMAP ? 0 : CHECKING_BLOCKS<Lookup>;
  if constexpr (CHECKING) {
    if (blockIdx.x == 0) return assert_permutation<Lookup>(indices, params);
  }
  const i64 thread = (i64)(blockIdx.x - CHECKING) * blockDim.x + threadIdx.x;
  if (thread >= params.count) return;
  const auto row = locate(thread, params.axes);
  const i64 position = row.coordinate[0], length = params.axes[0].extent.value;
  const i64 index = Lookup::at(indices + row.x, position, params);
  const i64 entry = INVERSE ? index : position;
  const Word value = INVERSE ? position : index;
  Word* section = (Word*)(table + row.y);
  section[entry] = value;
  if (entry < TABLE_PADDING) section[length + entry] = value;
  const Bitmap seen{(u32*)(zeroed + params.bitmap_at)};
  assert_indices<Lookup>(HAS_BITMAP
                             ? seen.add<Lookup>(Lookup::entry(indices, position, params), 0, params)
                             : index != OUT_OF_RANGE);
}
