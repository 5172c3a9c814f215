// Makes a table for the other kernels out of given indices, which may hold anything.
//
// Every entry written is in bounds, or a fill. The inverse scatters, and so leaves entries as they
// were if an index repeats.
#include "assertions.cuh"
#include "lookups.cuh"

struct TabulateShape : Bounds {
  i64 length;
};

template <class Index, class Lookup, bool INVERSE>
__global__ void __launch_bounds__(1024)
    tabulate(const char* given, char* table, const void*, const TabulateShape shape) {
  if constexpr (CHECKING_BLOCKS<Lookup>) {
    if (blockIdx.x == 0) return assert_permutation<Lookup>(given, shape);
  }
  const i64 position = (i64)(blockIdx.x - CHECKING_BLOCKS<Lookup>)*blockDim.x + threadIdx.x;
  if (position >= shape.length) return;
  const i64 index = Lookup::at(given, position, shape), entry = INVERSE ? index : position;
  const Index value = INVERSE ? position : index;
  ((Index*)table)[entry] = value;
  if (entry < TABLE_PADDING) ((Index*)table)[shape.length + entry] = value;
  assert_indices<Lookup>(index != OUT_OF_RANGE);
}
