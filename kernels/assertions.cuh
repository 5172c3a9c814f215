// check="assert": the kernel that reads the indices also checks them, and a bad one fails a
// device-side assertion. Kernels bring every index into bounds first, so nothing waits for a check.
//
// A take's index is checked by the thread that uses it. The assertion comes after that thread's
// stores, since a branch any earlier would keep its loads from being in flight together.
//
// A permutation must also have no repeats, which takes a bitmap of the positions seen. A block that
// reads whole orders keeps that itself. Otherwise one more block of the launch does nothing else.
// An order too long for that has its bitmap in global memory, in build_plain.cu or validate.cu.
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

// The positions that one or more orders have named, in shared or in global memory
struct Bitmap {
  u32* words;

  // By the whole block. A barrier must follow.
  __device__ __forceinline__ void clear(int bits) const {
    for (int word = threadIdx.x; 32 * word < bits; word += blockDim.x) words[word] = 0;
  }

  // Unlike `add`, this does not wait for the answer.
  __device__ __forceinline__ void set(u32 bit) const { atomicOr(words + bit / 32, 1u << bit % 32); }

  // By the whole block, after a barrier. Says whether this thread's share of the bits is set.
  __device__ __forceinline__ bool is_full(int bits) const {
    bool is_full = true;
    for (int word = threadIdx.x; 32 * word < bits; word += blockDim.x)
      is_full &= __popc(words[word]) == min(32, bits - 32 * word);
    return is_full;
  }

  // Says whether the entry is in range and new to the order whose bits start at `first`.
  template <class Lookup, class Int>
  __device__ __forceinline__ bool add(typename Lookup::Entry entry, Int first,
                                      const IndexBounds& bounds) const {
    const u64 position = Lookup::unchecked(entry, bounds);
    if (position >= (u64)bounds.size) return false;
    const Int bit = first + (Int)position;
    return !(atomicOr(words + (bit >> 5), 1u << (bit & 31)) >> (bit & 31) & 1);
  }
};

// The blocks at the start of the grid that only check. The first to start ends soonest.
template <class Lookup>
constexpr int CHECKING_BLOCKS = Lookup::ASSERTS && !Lookup::FILLS;

// The work of that block, on the one order that all rows share
template <class Lookup>
__device__ __forceinline__ void assert_permutation(const void* indices, const IndexBounds& bounds) {
  // with more loads in flight, fewer of the other blocks would be resident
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
