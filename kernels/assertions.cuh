// Device-side assertions for check="assert". The kernel that reads the indices also checks them.
// Kernels clamp every index into bounds first, so no access has to wait for a check.
//
// An index of a take is checked by the thread that uses it. The assertion comes after that thread's
// stores, since an earlier branch would keep its loads from being in flight together.
//
// A permutation must also have no repeats, and finding those takes a bitmap of the positions seen.
// A block that reads whole permutations keeps the bitmap itself. Otherwise the launch has one extra
// block that only checks. If a permutation is too long for that block, build_plain.cu or
// validate.cu keeps its bitmap in global memory.
#pragma once
#include "lookups.cuh"
#include "ptx.cuh"

template <class Lookup>
__device__ __forceinline__ void assert_indices(bool is_valid) {
  if constexpr (Lookup::ASSERTS && Lookup::FILLS) {
    assert_that(is_valid, "an index is out of range");
  } else if constexpr (Lookup::ASSERTS) {
    assert_that(is_valid,
                "an index is out of range or repeated, so the indices are no permutation. If they "
                "are a Permute's buffer, something such as a moving average has overwritten it: "
                "reload it, and keep it out of the average or use a Permutation");
  }
}

// One bit for each position of one or more permutations, in shared or global memory.
struct Bitmap {
  u32* words;

  // The whole block must call this, and a barrier must follow.
  __device__ __forceinline__ void clear(int bits) const {
    for (int word = threadIdx.x; 32 * word < bits; word += blockDim.x) words[word] = 0;
  }

  // Unlike `add`, this does not wait for the result of the atomic.
  __device__ __forceinline__ void set(u32 bit) const { atomicOr(words + bit / 32, 1u << bit % 32); }

  // Returns whether this thread's share of the bits is all set. The whole block must call this,
  // after a barrier.
  __device__ __forceinline__ bool is_full(int bits) const {
    bool is_full = true;
    for (int word = threadIdx.x; 32 * word < bits; word += blockDim.x)
      is_full &= __popc(words[word]) == min(32, bits - 32 * word);
    return is_full;
  }

  // Sets the entry's bit in the permutation whose bits start at `first`. Returns whether the entry
  // is in range and had not been seen.
  template <class Lookup, class Int>
  __device__ __forceinline__ bool add(typename Lookup::Entry entry, Int first,
                                      const IndexBounds& bounds) const {
    const u64 position = Lookup::unchecked(entry, bounds);
    if (position >= (u64)bounds.size) return false;
    const Int bit = first + (Int)position;
    return !(atomicOr(words + (bit >> 5), 1u << (bit & 31)) >> (bit & 31) & 1);
  }
};

// The number of blocks that only check. They are first in the grid, so that they finish early.
template <class Lookup>
constexpr int CHECKING_BLOCKS = Lookup::ASSERTS && !Lookup::FILLS;

// The work of the checking block: it asserts the one permutation that all rows share.
template <class Lookup>
__device__ __forceinline__ void assert_permutation(const void* indices, const IndexBounds& bounds) {
  // More loads in flight would take registers, and so lower the occupancy of the other blocks.
  constexpr int ITEMS = 8;
  const int threads = blockDim.x, length = bounds.size;
  const Bitmap seen{(u32*)shared_memory()};
  seen.clear(length);
  __syncthreads();
  bool is_valid = true;
#pragma unroll 1
  for (int first = threadIdx.x; first < length; first += ITEMS * threads) {
    typename Lookup::Entry entries[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; ++k)
      entries[k] =
          Lookup::entry((const char*)indices, min(first + k * threads, length - 1), bounds);
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      if (first + k * threads < length) is_valid &= seen.add<Lookup>(entries[k], 0, bounds);
    }
  }
  assert_indices<Lookup>(is_valid);
}
