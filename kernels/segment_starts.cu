// Finds where each list starts among the items of sort.cu. A thread searches for one.
#include "axes.cuh"
#include "sorted_segments.cuh"

struct FindStartsShape : SortedShape {
  i64 count;
  Divisor<i64> in_group;  // one more than its lists
};

template <class Item, class Lookup>
__global__ void segment_starts(const char* items, char* table, const void*,
                            const FindStartsShape shape) {
  const i64 number = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (number >= shape.count) return;
  const Lookup sorted(items, shape.in_group.quotient(number), shape);
  ((u32*)(table + shape.starts_at))[number] =
      sorted.search(shape.in_group.remainder(number), 0, sorted.places);
}
