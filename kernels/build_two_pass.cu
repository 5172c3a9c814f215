// Builds the tables of two_pass.cu from given indices, which say where each word of x is bound.
//
// A block takes one chunk of x, and sorts it by counting. Each run reserves its room in the
// intermediate with one atomic, whose order changes the tables but not the permutation that they
// stand for.
//
// Indices that repeat may overfill a chunk of y. Every run still lies within the row.
#include "long_rows.cuh"
#include "lookups.cuh"
#include "scan.cuh"

constexpr int THREADS = 1024;

// cuperm/_planning/kernels/two_pass.py describes the tables, which are zero at the launch. Here
// each chunk of x numbers its runs from `chunks` times its own number.
struct BuildTwoPassParams : IndexBounds {
  i64 sends_at, marks_at, firsts_at, shifts_at;
  i64 filled_at;  // u32 for each chunk of y, the words that it has been promised
  i32 chunks;
};

template <class Word, class Lookup, int CHUNK>
__global__ void __launch_bounds__(THREADS, 1)
    build_two_pass(const char* targets, char* tables, const void*,
                   const BuildTwoPassParams params) {
  u32* totals = (u32*)shared_memory();
  u32* marks = totals + WARP;
  u32* slots = marks + CHUNK / 32;     // for each run: its length, and then its next slot
  u32* moves = slots + params.chunks;  // and from a slot to the place in its chunk of y
  const int thread = threadIdx.x, length = params.size, start = blockIdx.x * CHUNK;
  const int words = min(CHUNK, length - start), first_run = blockIdx.x * params.chunks;

  for (int i = thread; i < CHUNK / 32 + params.chunks; i += THREADS) marks[i] = 0;
  __syncthreads();
#pragma unroll 8
  for (int word = thread; word < words; word += THREADS)
    atomicAdd(slots + (u32)Lookup::at(targets, start + word, params) / CHUNK, 1);
  __syncthreads();

  // One sum counts the words in its lower half and the runs in its upper.
  const int each = (params.chunks + THREADS - 1) / THREADS;
  const int begin = thread * each, end = min(begin + each, params.chunks);
  u32 own = 0;
  for (int to = begin; to < end; ++to) own += slots[to] + (slots[to] ? 1 << 16 : 0);
  const u32 before = exclusive_scan(own, totals);
  for (int to = begin, slot = before & 0xffff, run = before >> 16; to < end; ++to) {
    const int count = slots[to];
    if (count == 0) continue;
    const u32 landed = atomicAdd((u32*)(tables + params.filled_at) + to, count);
    const int location = min((u32)to * CHUNK + landed, (u32)(length - count));
    ((i32*)(tables + params.shifts_at))[first_run + run++] = location - slot;
    atomicOr(marks + slot / 32, 1u << slot % 32);
    slots[to] = slot, moves[to] = landed - slot;
    slot += count;
  }
  __syncthreads();

  const u32 mark = thread < CHUNK / 32 ? marks[thread] : 0;
  const int runs_before = exclusive_scan(__popc(mark), totals), at = start / 32 + thread;
  if (thread < CHUNK / 32) {
    ((u32*)(tables + params.marks_at))[at] = mark;
    if (at % ITEMS_PER_LOAD == 0)
      ((i32*)(tables + params.firsts_at))[at / ITEMS_PER_LOAD] = first_run + runs_before - 1;
  }
  u16* sends = (u16*)(tables + params.sends_at) + start;
#pragma unroll 8
  for (int word = thread; word < words; word += THREADS) {
    const u32 target = Lookup::at(targets, start + word, params);
    const u32 slot = atomicAdd(slots + target / CHUNK, 1),
              in_hands = slot % (ITEMS_PER_LOAD * WARP);
    sends[slot - in_hands + in_hands % WARP * ITEMS_PER_LOAD + in_hands / WARP] = word;
    ((u16*)tables)[target] = (slot + moves[target / CHUNK]) % CHUNK;
  }
}
