// Reads the indices of a scatter, where they lie.
//
// A term is what one index contributes to the result. Its target is the position of y that it goes
// to, and its source, if the call has one, is the position of x that it comes from. A group is the
// rows that share their indices. Terms are numbered in C order within a group, one group after
// another.
#pragma once
#include "axes.cuh"
#include "lookups.cuh"
#include "ptx.cuh"

// `term_axes` counts the terms. Its x is the indices, its y the source, and its z the weights.
template <class Int, int RANK>
struct TermsParams {
  IndexBounds targets, sources;
  Axis<Int> term_axes[RANK];
};

template <class Target, class Source>
struct Entries {
  Target target;
  Source source;
};

template <class Target, class Source>
__device__ __forceinline__ Entries<Target, Source> paired(Target target, Source source) {
  return {target, source};
}

// Targets is a TakeIndices. So is Sources, unless it is NoLookup.
template <class Targets, class Sources, class Int, int RANK>
struct Terms : LookupDefaults {
  using Arguments = TermsParams<Int, RANK>;
  using Position = Int;
  static constexpr bool IS_ON_DEVICE = true, HAS_SOURCE = Sources::IS_ON_DEVICE;

  const void *indices, *source;
  const Arguments& params;
  bool is_valid = true;  // of all indices that this thread has read

  __device__ __forceinline__ Terms(const void* indices, const void* source, const Arguments& params)
      : indices(indices), source(source), params(params) {}

  // Loading a term's entries is a step of its own, so that a kernel can have many loads in flight.
  __device__ __forceinline__ auto entries_of(Int term) const {
    const auto at = locate(term, params.term_axes);
    const auto target = Targets::entry((const char*)indices + at.x, 0, params.targets);
    if constexpr (HAS_SOURCE)
      return paired(target, Sources::entry((const char*)source + at.y, 0, params.sources));
    else return paired(target, 0);
  }

  // The result is negative if the term is skipped, for either of its indices.
  template <class Loaded>
  __device__ __forceinline__ Int target_from(Loaded entries) {
    const Int target = Targets::template position_of<Int>(entries.target, params.targets);
    is_valid &= target != OUT_OF_RANGE;
    return source_from(entries, 0) < 0 ? PADDED : target;
  }

  // Without a source, a term comes from its own `position` in the group.
  template <class Loaded>
  __device__ __forceinline__ Int source_from(Loaded entries, Int position) {
    if constexpr (HAS_SOURCE) {
      position = Sources::template position_of<Int>(entries.source, params.sources);
      is_valid &= position != OUT_OF_RANGE;
    }
    return position;
  }

  __device__ __forceinline__ Int target_of(Int term) { return target_from(entries_of(term)); }

  __device__ __forceinline__ Int source_of(Int term, Int position) {
    return source_from(entries_of(term), position);
  }

  template <class Bits>
  __device__ __forceinline__ Bits weight_of(Int term, const char* weights) const {
    return __ldg((const Bits*)(weights + locate(term, params.term_axes).z));
  }

  // Call this last, for the reason that assertions.cuh gives.
  __device__ __forceinline__ void assert_valid() const {
    if constexpr (Targets::ASSERTS || Sources::ASSERTS)
      assert_that(is_valid, "an index is out of range");
  }
};
