// Checks device indices: each must be in range, and a permutation must have no repeats.
//
// It only sets an error flag, and the host then works out the message. If the lookup asserts, a bad
// index fails a device-side assertion instead, and nothing goes to the host.
//
// Word:   The type of the error flag.
// BITMAP: The memory that holds the bitmap with which repeats are found, or NONE for a take.
// PADS:   There is a padding index, which is valid even if it is out of range.
#include "assertions.cuh"
#include "axes.cuh"
#include "lookups.cuh"
#include "ptx.cuh"

constexpr int ITEMS = 4;

// The bitmap has one bit for each position of each row.
enum BitmapSpace { NONE, SHARED, GLOBAL };

// In `axes`, x is the indices, and y is the first bit of their row in the bitmap.
template <class Int, int RANK>
struct ValidateParams : IndexBounds {
  Int count;  // the number of indices
  Int share;  // indices per block; whole rows if the bitmap is in shared memory
  Axis<Int> axes[RANK];
};

// `error_flag` is in host memory, and `bitmap` is in global memory. Both must be zero at
// the launch.
template <class Word, class Lookup, class Int, int RANK, BitmapSpace BITMAP, bool PADS>
__global__ void __launch_bounds__(1024)
    validate(const char* indices, char* error_flag, const void*,
             const ValidateParams<Int, RANK> params, u32* bitmap) {
  const Int threads = blockDim.x, begin = (Int)blockIdx.x * params.share;
  const Int count = min(params.share, params.count - begin);
  const Bitmap seen{BITMAP == SHARED ? (u32*)shared_memory() : bitmap};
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
