// Checks given indices: each must be in range, and in a permutation none may come twice.
//
// It only says whether they are right, and the host then finds the words for what is wrong. If the
// lookup asserts, nothing goes to the host.
#include "assertions.cuh"
#include "axes.cuh"
#include "lookups.cuh"
#include "ptx.cuh"

constexpr int ITEMS = 4;

// Where a permutation has a bit for each place of each row
enum BitmapSpace { NONE, SHARED, GLOBAL };

// In the axes, x is the indices, and y the first mark of their row.
template <class Int, int RANK>
struct ValidateParams : IndexBounds {
  Int count;
  Int share;  // of a block; whole rows if it keeps their marks
  Axis<Int> axes[RANK];
};

// `error_flag` is in the host's memory. It and `marks` are zero at the launch.
// PADS: there is an index that stands for zero.
template <class Word, class Lookup, class Int, int RANK, BitmapSpace BITMAP, bool PADS>
__global__ void __launch_bounds__(1024)
    validate(const char* indices, char* error_flag, const void*,
             const ValidateParams<Int, RANK> params, u32* marks) {
  const Int threads = blockDim.x, begin = (Int)blockIdx.x * params.share;
  const Int count = min(params.share, params.count - begin);
  const Bitmap seen{BITMAP == SHARED ? (u32*)shared_memory() : marks};
  if constexpr (BITMAP == SHARED) {
    seen.clear(count);
    __syncthreads();
  }
  bool is_valid = true;
#pragma unroll 1
  for (Int first = threadIdx.x; first < count; first += ITEMS * threads) {
    typename Lookup::Entry entries[ITEMS];
    Int rows[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const auto location = locate(begin + min(first + item * threads, count - 1), params.axes);
      entries[item] = __ldg((const typename Lookup::Entry*)(indices + location.x));
      rows[item] = location.y - (BITMAP == SHARED ? begin : 0);
    }
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      if constexpr (BITMAP == NONE) {
        is_valid &= Lookup::unchecked(entries[item], params) < (u64)params.size ||
                    (PADS && Lookup::is_pad(entries[item], params));
      } else if (first + item * threads < count) {
        is_valid &= seen.add<Lookup>(entries[item], rows[item], params);
      }
    }
  }
  assert_indices<Lookup>(is_valid);
  if (!Lookup::ASSERTS && !is_valid) *(Word*)error_flag = 1;
}
