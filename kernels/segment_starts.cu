// Finds where each list starts among the items of sort.cu. A thread searches for one.
#include "axes.cuh"
#include "sorted_segments.cuh"

struct SegmentStartsParams : SortedParams {
  i64 count;
  FastDivmod<i64> in_group;  // one more than its lists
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
