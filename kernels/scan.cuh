// A block-wide prefix sum. The block must consist of whole warps.
#pragma once
#include "vectors.cuh"

// Returns the sum of the values of the threads before this one. `totals` is one u32 of shared
// memory per warp, and must not be written again before another barrier.
__device__ __forceinline__ u32 exclusive_scan(u32 value, u32* totals) {
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  u32 sum = value;
#pragma unroll
  for (int by = 1; by < WARP; by *= 2) {
    const u32 earlier = __shfl_up_sync(~0u, sum, by);
    if (lane >= by) sum += earlier;
  }
  if (lane == WARP - 1) totals[warp] = sum;
  __syncthreads();
#pragma unroll 8
  for (int other = 0; other < warp; ++other) sum += totals[other];
  return sum - value;
}
