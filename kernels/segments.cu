// Completes the table of sorted_segments.cuh, once sort.cu has written its items.
//
// The first threads each look at one item in every CHUNK. Each whole chunk of a long segment holds
// exactly one of those, whose thread lists it, along with a short chunk that ends the segment. The
// order of the lists varies from run to run, but no sum depends on it. The other threads each find
// one CSR offset by a search.
#include "axes.cuh"
#include "sorted_segments.cuh"

struct SegmentsParams : SortedParams {
  i64 samples, offsets;  // in all groups together
  FastDivmod<i64> group_samples, group_offsets;
};

// The two lengths of the lists must be zero at the launch.
template <class Word, class Lookup>
__global__ void segments(const char* items, char* table, const void*,
                         const __grid_constant__ SegmentsParams params) {
  const i64 sample = (i64)blockIdx.x * blockDim.x + threadIdx.x, offset = sample - params.samples;
  if (offset >= params.offsets) return;
  if (offset >= 0) {
    const Lookup sorted(items, params.group_offsets.quotient(offset), params);
    const Word key = min(params.group_offsets.remainder(offset) << params.coarse_bits, params.size);
    ((typename Lookup::Start*)(table + params.starts_at))[offset] =
        sorted.search_far(key, 0, sorted.positions);
    return;
  }

  const u32 group = params.group_samples.quotient(sample),
            at = CHUNK * params.group_samples.remainder(sample);
  const Lookup sorted(items, group, params);
  const Word key = sorted.key_at(at);
  if (!sorted.reaches(key, at, CHUNK / 2)) return;
  const Range segment = sorted.segment_around(key, at);
  u32 number = (at - segment.start) / CHUNK;
  const u32 whole = segment.length / CHUNK;
  if (segment.length <= CHUNK || number >= whole) return;
  u32* counts = (u32*)(table + params.counts_at);
  do {
    Chunk chunk = {segment.start, segment.length, number, group};
    ((Chunk*)(table + params.chunks_at))[atomicAdd(counts, 1)] = chunk;
    chunk.number /= CHUNK;
    if (number % CHUNK == 0) ((Chunk*)(table + params.nodes_at))[atomicAdd(counts + 1, 1)] = chunk;
  } while (++number == whole && segment.length % CHUNK);
}
