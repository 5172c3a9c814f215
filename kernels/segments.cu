// Completes the table of sorted_segments.cuh, once sort.cu has written its items.
//
// The first threads each look at one slot of level 1, and list its chunk if it has one. The order
// of the lists varies from run to run, but no sum depends on it. The other threads each find one
// CSR offset by a search.
#include "axes.cuh"
#include "sorted_segments.cuh"

constexpr int PROBES = 3;
constexpr u32 NEAR = 64;  // most segments end within this many items

struct SegmentsParams : SortedParams {
  i64 slots, offsets;  // in all groups together
  FastDivmod<i64> group_slots, group_offsets;
};

// The two lengths of the lists must be zero at the launch.
template <class Word, class Lookup>
__global__ void segments(const char* items, char* table, const void*, const SegmentsParams params) {
  const i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x, offset = thread - params.slots;
  if (offset >= params.offsets) return;
  if (offset >= 0) {
    const Lookup sorted(items, params.group_offsets.quotient(offset), params);
    const Word key = min(params.group_offsets.remainder(offset) << params.coarse_bits, params.size);
    ((u32*)(table + params.starts_at))[offset] =
        sorted.template search<PROBES>(key, 0, sorted.positions);
    return;
  }

  const u32 group = params.group_slots.quotient(thread);
  const Lookup sorted(items, group, params);
  const auto find = [&](Word key, u32 at) {
    const u32 before = at - min(at, NEAR), after = min(at + NEAR, sorted.positions);
    const u32 low = sorted.has(before, key) ? 0 : before;
    const u32 high = sorted.has(after, key) ? sorted.positions : after;
    const u32 start = sorted.template search<PROBES>(key, low, at);
    return Range{start, sorted.template search<PROBES>(key + 1, at, high) - start};
  };
  Chunk chunk;
  if (!sorted.chunk_for(1, params.group_slots.remainder(thread), chunk, find)) return;
  chunk.group = group;
  u32* counts = (u32*)(table + params.counts_at);
  ((Chunk*)(table + params.chunks_at))[atomicAdd(counts, 1)] = chunk;
  if (chunk.number % CHUNK) return;
  chunk.number /= CHUNK;
  ((Chunk*)(table + params.nodes_at))[atomicAdd(counts + 1, 1)] = chunk;
}
