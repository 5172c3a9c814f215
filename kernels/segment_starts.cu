// Computes the CSR offsets of the segments in the output of sort.cu. Each thread finds the start of
// one segment by binary search. Lookup is a SortedSegments.
#include "axes.cuh"
#include "sorted_segments.cuh"

struct SegmentStartsParams : SortedParams {
  i64 count;                 // offsets in all groups together
  FastDivmod<i64> in_group;  // offsets per group, which is one more than its segments
};

template <class Word, class Lookup>
__global__ void segment_starts(const char* items, char* table, const void*,
                               const SegmentStartsParams params) {
  const i64 number = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (number >= params.count) return;
  const Lookup sorted(items, params.in_group.quotient(number), params);
  ((u32*)(table + params.starts_at))[number] =
      sorted.search(params.in_group.remainder(number), 0, sorted.positions);
}
