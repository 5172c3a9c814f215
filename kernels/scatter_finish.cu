// Adds the partial sums that scatter.cu has written for the long segments, however many levels they
// have.
//
// A thread adds one column of one node, and stores the sum on the next level. The last thread to
// arrive at a chunk of those goes on to add that chunk, so no thread ever waits for another. Task t
// takes every t-th node of the list.
//
// BATCH: Partial sums whose loads are in flight at once.
#include "scatter.cuh"

template <class Word, class Lookup, class Number, class Int, int RANK, int GROUPS, int BATCH,
          bool UPDATES>
__global__ void scatter_finish(const char*, char* y, const void* table,
                               const __grid_constant__ ScatterParams<Int, RANK, GROUPS> params,
                               Accumulator<Number, Word>* partials, u32* arrivals) {
  using Sums = Accumulator<Number, Word>;
  const Int thread = (Int)blockIdx.x * (Int)blockDim.x + (Int)threadIdx.x;
  if (thread >= params.threads) return;
  const u32 listed = __ldg((const u32*)((const char*)table + params.counts_at) + 1);
  const auto [task, column] = params.share_of(thread, 1);
#pragma unroll 1
  for (i64 entry = task; entry < listed; entry += params.tasks.value) {
    const Chunk node = ((const Chunk*)((const char*)table + params.nodes_at))[entry];
    const Int group = GROUPS ? node.group : 0;
    const Lookup sorted(table, group, params);
    const Int key = sorted.key_at(node.start);
#pragma unroll 1
    for (u32 level = 1, number = node.number;; ++level, number /= CHUNK) {
      const u32 on_level = sorted.sums_on(level, node.length);
      const u32 first = sorted.first_slot(level, node.start) + CHUNK * number;
      const u32 count = min(CHUNK, on_level - CHUNK * number);
      if (level > 1 && arrive(arrivals + params.arrival(group, first, column)) + 1 < count) break;
      const Sums* sums = partials + params.partial(group, first, column);
      // They have often left L2, and a round trip to DRAM for each batch would be most of the
      // launch.
#pragma unroll 1
      for (u32 k = BATCH; level == 1 && k < count; ++k)
        prefetch((const char*)(sums + (i64)k * params.columns));
      Sums total = {};
#pragma unroll 1
      for (u32 done = 0; done < count; done += BATCH) {
        Sums batch[BATCH];
#pragma unroll
        for (int k = 0; k < BATCH; ++k)
          batch[k] = sums[(i64)min(done + k, count - 1) * params.columns];
#pragma unroll
        for (int k = 0; k < BATCH; ++k) {
          if (done + k < count) total.add(batch[k]);
        }
      }
      if (on_level <= CHUNK) {
        const Int to = params.in_y(group, key, column);
        store_result<UPDATES, false>(y, to, total, node.length, UPDATES ? *(Word*)(y + to) : Word{});
        break;
      }
      partials[params.partial(group, sorted.first_slot(level + 1, node.start) + number, column)] =
          total;
    }
  }
}
