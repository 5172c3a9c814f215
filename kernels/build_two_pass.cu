// Builds the tables of two_pass.cu from device indices that give each word's position in y.
//
// Each block does a counting sort of one chunk of x, which has CHUNK words. Each run reserves its
// room in the intermediate array with one atomic. The order of those atomics changes the tables,
// but not the permutation that they represent.
//
// Repeated indices may overfill a chunk of y, but every run still lies within the row.
#include "long_rows.cuh"
#include "lookups.cuh"
#include "scan.cuh"

constexpr int THREADS = 1024;

// cuperm/_planning/tables/two_pass.py describes the tables. They must be zero at the launch. Here,
// chunk c of x numbers its runs from c * chunks.
struct BuildTwoPassParams : IndexBounds {
  i64 sends_at, heads_at, bases_at, shifts_at;  // byte offsets in the tables
  i64 filled_at;  // the offset of one u32 for each chunk of y, which counts its reserved words
  i32 chunks;     // chunks per row
};

template <class Word, class Lookup, int CHUNK>
__global__ void __launch_bounds__(THREADS, 1)
    build_two_pass(const char* targets, char* tables, const void*,
                   const BuildTwoPassParams params) {
  u32* totals = (u32*)shared_memory();
  u32* heads = totals + WARP;
  // For each run, this holds its length at first, and then its next position in the sorted chunk.
  u32* cursors = heads + CHUNK / 32;
  // Adding this to a position in the sorted chunk gives the position in the run's chunk of y.
  u32* deltas = cursors + params.chunks;
  const int thread = threadIdx.x, length = params.size, start = blockIdx.x * CHUNK;
  const int words = min(CHUNK, length - start), first_run = blockIdx.x * params.chunks;

  for (int i = thread; i < CHUNK / 32 + params.chunks; i += THREADS) heads[i] = 0;
  __syncthreads();
#pragma unroll 8
  for (int word = thread; word < words; word += THREADS)
    atomicAdd(cursors + (u32)Lookup::at(targets, start + word, params) / CHUNK, 1);
  __syncthreads();

  // One scan counts the words in its low 16 bits and the runs in its high 16 bits.
  const int each = (params.chunks + THREADS - 1) / THREADS;
  const int begin = thread * each, end = min(begin + each, params.chunks);
  u32 own = 0;
  for (int to = begin; to < end; ++to) own += cursors[to] + (cursors[to] ? 1 << 16 : 0);
  const u32 before = exclusive_scan(own, totals);
  for (int to = begin, cursor = before & 0xffff, run = before >> 16; to < end; ++to) {
    const int count = cursors[to];
    if (count == 0) continue;
    const u32 reserved = atomicAdd((u32*)(tables + params.filled_at) + to, count);
    const int location = min((u32)to * CHUNK + reserved, (u32)(length - count));
    ((i32*)(tables + params.shifts_at))[first_run + run++] = location - cursor;
    atomicOr(heads + cursor / 32, 1u << cursor % 32);
    cursors[to] = cursor, deltas[to] = reserved - cursor;
    cursor += count;
  }
  __syncthreads();

  const u32 head_bits = thread < CHUNK / 32 ? heads[thread] : 0;
  const int runs_before = exclusive_scan(__popc(head_bits), totals), at = start / 32 + thread;
  if (thread < CHUNK / 32) {
    ((u32*)(tables + params.heads_at))[at] = head_bits;
    if (at % ITEMS_PER_LOAD == 0)
      ((i32*)(tables + params.bases_at))[at / ITEMS_PER_LOAD] = first_run + runs_before - 1;
  }
  u16* sends = (u16*)(tables + params.sends_at) + start;
#pragma unroll 8
  for (int word = thread; word < words; word += THREADS) {
    const u32 target = Lookup::at(targets, start + word, params);
    const u32 cursor = atomicAdd(cursors + target / CHUNK, 1),
              in_load = cursor % (ITEMS_PER_LOAD * WARP);
    sends[cursor - in_load + in_load % WARP * ITEMS_PER_LOAD + in_load / WARP] = word;
    ((u16*)tables)[target] = (cursor + deltas[target / CHUNK]) % CHUNK;
  }
}
