// Checks given indices: each must be in range, and in a permutation none may come twice.
//
// It only says whether they are right. The host then finds the words for what is wrong.
#include "axes.cuh"
#include "lookups.cuh"
#include "ptx.cuh"

constexpr int ITEMS = 4;

// Where a permutation has a bit for each place of each row
enum Marks { NONE, IN_BLOCK, IN_MEMORY };

// In the axes, x is the indices, and y the first mark of their row.
template <class Int, int RANK>
struct ValidateShape : Bounds {
  Int count;
  Int share;  // of a block; whole rows if it keeps their marks
  Axis<Int> axes[RANK];
};

// `verdict` is in the host's memory. It and `marks` are zero at the launch.
// PADS: there is an index that stands for zero.
template <class Word, class Lookup, class Int, int RANK, Marks MARKS, bool PADS>
__global__ void validate(const char* given, char* verdict, const void*,
                         const ValidateShape<Int, RANK> shape, u32* marks) {
  const Int threads = blockDim.x, begin = (Int)blockIdx.x * shape.share;
  const Int count = min(shape.share, shape.count - begin);
  if constexpr (MARKS == IN_BLOCK) {
    marks = (u32*)shared_memory();
    for (Int word = threadIdx.x; 32 * word < count; word += threads) marks[word] = 0;
    __syncthreads();
  }
  bool is_wrong = false;
#pragma unroll 1
  for (Int first = threadIdx.x; first < count; first += ITEMS * threads) {
    typename Lookup::Entry entries[ITEMS];
    Int rows[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const auto place = locate(begin + min(first + item * threads, count - 1), shape.axes);
      entries[item] = __ldg((const typename Lookup::Entry*)(given + place.x));
      rows[item] = place.y - (MARKS == IN_BLOCK ? begin : 0);
    }
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const u64 place = Lookup::unchecked(entries[item], shape);
      if (place >= (u64)shape.size) {
        is_wrong |= !(PADS && Lookup::is_pad(entries[item], shape));
      } else if (MARKS != NONE && first + item * threads < count) {
        const Int mark = rows[item] + (Int)place;
        is_wrong |= atomicOr(marks + (mark >> 5), 1u << (mark & 31)) >> (mark & 31) & 1;
      }
    }
  }
  if (is_wrong) *(Word*)verdict = 1;
}
