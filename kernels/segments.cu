// Completes the table of sorted_segments.cuh, once sort.cu has written its items.
//
// The threads of the first blocks each look at one item in every CHUNK. Each whole chunk of a long
// segment holds exactly one of those, whose thread lists it, along with a short chunk that ends the
// segment. The order of the lists varies from run to run, but no sum depends on it. The other
// threads each find one CSR offset by a search.
#include "axes.cuh"
#include "ptx.cuh"
#include "scan.cuh"
#include "sorted_segments.cuh"

struct SegmentsParams : SortedParams {
  i64 samples, offsets;  // in all groups together
  i64 sampling_blocks;
  FastDivmod<i64> group_samples, group_offsets;
};

// The two lengths of the lists must be zero at the launch.
template <class Word, class Lookup>
__global__ void segments(const char* items, char* table, const void*,
                         const __grid_constant__ SegmentsParams params) {
  if (blockIdx.x >= params.sampling_blocks) {
    const i64 offset = (blockIdx.x - params.sampling_blocks) * blockDim.x + threadIdx.x;
    if (offset >= params.offsets) return;
    const Lookup sorted(items, params.group_offsets.quotient(offset), params);
    const Word key = min(params.group_offsets.remainder(offset) << params.coarse_bits, params.size);
    ((typename Lookup::Start*)(table + params.starts_at))[offset] =
        sorted.search_far(key, 0, sorted.positions);
    return;
  }

  // This thread lists `chunks` chunks from `chunk` on, and a node if one begins among them.
  const i64 sample = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  Chunk chunk = {};
  u32 chunks = 0;
  if (sample < params.samples) {
    const u32 group = params.group_samples.quotient(sample),
              at = CHUNK * params.group_samples.remainder(sample);
    const Lookup sorted(items, group, params);
    const Word key = sorted.key_at(at);
    const Range segment =
        sorted.reaches(key, at, CHUNK / 2) ? sorted.segment_around(key, at) : Range{};
    chunk = {segment.start, segment.length(), (at - segment.start) / CHUNK, group};
    const u32 whole = segment.length() / CHUNK;
    if (segment.length() > CHUNK && chunk.number < whole)
      chunks = 1 + (chunk.number + 1 == whole && segment.length() % CHUNK);
  }
  const bool has_node = -chunk.number % CHUNK < chunks;

  // Atomics on one address take turns, so a block reserves its room in the lists all at once.
  u32 *totals = (u32*)shared_memory(), *firsts = totals + WARP;
  const u32 own = chunks | has_node << 16, before = exclusive_scan(own, totals);
  if (threadIdx.x == blockDim.x - 1 && before + own) {
    u32* counts = (u32*)(table + params.counts_at);
    firsts[0] = atomicAdd(counts, (before + own) & 0xffff);
    firsts[1] = atomicAdd(counts + 1, (before + own) >> 16);
  }
  __syncthreads();
  if (has_node) {
    const Chunk node = {chunk.start, chunk.length, (chunk.number + chunks - 1) / CHUNK,
                        chunk.group};
    ((Chunk*)(table + params.nodes_at))[firsts[1] + (before >> 16)] = node;
  }
  for (u32 k = 0; k < chunks; ++k, ++chunk.number)
    ((Chunk*)(table + params.chunks_at))[firsts[0] + (before & 0xffff) + k] = chunk;
}
