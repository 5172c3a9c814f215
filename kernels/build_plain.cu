// Makes a table for the other kernels out of given indices, which may hold anything.
//
// Every entry written is in bounds, or a fill. The inverse scatters, and so leaves entries as they
// were if an index repeats.
#include "assertions.cuh"
#include "lookups.cuh"

struct BuildPlainParams : IndexBounds {
  i64 length;
  i64 bitmap_at;  // in `zeroed`
};

// With HAS_BITMAP, a permutation is asserted by all threads, in memory that a later launch needs
// zeroed anyway.
template <class Word, class Lookup, bool INVERSE, bool HAS_BITMAP>
__global__ void __launch_bounds__(1024) build_plain(const char* indices, char* table, const void*,
                                                    const BuildPlainParams params, char* zeroed) {
  constexpr int CHECKING = HAS_BITMAP ? 0 : CHECKING_BLOCKS<Lookup>;
  if constexpr (CHECKING) {
    if (blockIdx.x == 0) return assert_permutation<Lookup>(indices, params);
  }
  const i64 position = (i64)(blockIdx.x - CHECKING) * blockDim.x + threadIdx.x;
  if (position >= params.length) return;
  const i64 index = Lookup::at(indices, position, params), entry = INVERSE ? index : position;
  const Word value = INVERSE ? position : index;
  ((Word*)table)[entry] = value;
  if (entry < TABLE_PADDING) ((Word*)table)[params.length + entry] = value;
  const Bitmap seen{(u32*)(zeroed + params.bitmap_at)};
  assert_indices<Lookup>(HAS_BITMAP
                             ? seen.add<Lookup>(Lookup::entry(indices, position, params), 0, params)
                             : index != OUT_OF_RANGE);
}
