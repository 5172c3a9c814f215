// Permutes rows of any length in two passes. The row's own memory in y holds the intermediate.
//
// It is chosen when a contiguous row is too long for a cluster, or the GPU has no clusters. The
// first pass is a partition: a block loads a chunk of x, groups its words by their destination
// chunk of y, and writes one contiguous run into each of those. The second pass is a local sort: a
// block loads a chunk of y, and writes it back in order. All loads are whole chunks, and all stores
// are runs.
//
// One launch does both passes. It sorts a row as soon after partitioning it as it can without
// waiting, so that the intermediate of a row of a few MB is still in L2, while x and the finished y
// stream past it. A block gets its task from an atomic ticket, and waits only for lower tickets.
// Running blocks hold those, so no schedule can deadlock.
//
// CHUNK:          Words per chunk.
// THREADS:        Threads per block.
// ROWS:           Rows in a group, which a block handles together with one read of the tables.
// UNALIGNED:      Some row of x or y does not start or end on a multiple of 16 bytes.
// STREAMS_TABLES: The tables are marked evict-first, so that L2 keeps the intermediate.
#include "long_rows.cuh"
#include "lookups.cuh"

// cuperm/_planning/tables/two_pass.py describes the tables.
template <int RANK>
struct TwoPassParams {
  LongRows<RANK> rows;
  i64 sends_at, heads_at, bases_at, shifts_at;  // byte offsets in the tables, after `gathers`
  i32 length;                                   // words per row
  i32 tasks;                                    // tasks in each pass
  i32 lead;  // partition tasks that come before the first local sort
  // Tasks go through the `band` groups of rows in a band, then along the row's `chunks`, and then
  // on to the next band. The rows of a band thus share one read of the tables from DRAM.
  FastDivmod<i32> band, chunks;
};

constexpr int RESIDENT_THREADS = 1024;  // per SM, which leaves 64 registers for each

// Loads of indices in flight per thread in the partition. From sm_100 on, more would spill.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 1000
constexpr int MAX_IN_FLIGHT = 4;
#else
constexpr int MAX_IN_FLIGHT = 2;
#endif

// Unlike cluster.cu, this kernel is not limited by its instructions, and dp2a makes it slower.
template <class Word, int COUNT>
__device__ __forceinline__ auto gather_vector(const char* staged,
                                              const Vector<u16, COUNT>& indices) {
  Vector<Word, COUNT> vector;
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    const u32 pair = indices.reg[k / 2];
    vector.word[k] = ((const Word*)staged)[k % 2 ? pair >> 16 : pair & 0xffff];
  }
  return vector;
}

// Starts loading the aligned vectors that cover a chunk. Every byte keeps its address modulo 16.
// STREAMS marks the loads evict-first in L2, which requires them to go through registers.
template <class Word, int THREADS, int STEPS, bool UNALIGNED, bool STREAMS>
__device__ __forceinline__ const char* load_chunk(const char* array, i64 offset, int bytes,
                                                  Span<i64> span, char* stage) {
  const char* from = array + offset;
  const int misalignment = UNALIGNED ? (u64)from % 16 : 0,
            first = 16 * (int)threadIdx.x - misalignment;
  char* staged = stage + misalignment;
  const auto is_whole = [&](int at) { return !UNALIGNED || span.contains(offset + at, 16); };
  uint4 vectors[STEPS + UNALIGNED];
#pragma unroll
  for (int step = 0, at = first; step < STEPS + UNALIGNED; ++step, at += 16 * THREADS) {
    if (!is_whole(at)) copy_words<Word>(staged, from, max(at, 0), min(at + 16, bytes));
    else if (!STREAMS) copy_async<16>(staged + at, from + at, at < bytes);
    else if (at < bytes) vectors[step] = __ldcs((const uint4*)(from + at));
  }
#pragma unroll
  for (int step = 0, at = first; step < STEPS + UNALIGNED; ++step, at += 16 * THREADS) {
    if (STREAMS && at < bytes && is_whole(at)) *(uint4*)(staged + at) = vectors[step];
  }
  return staged;
}

// `counters` must be zero at the launch. The first hands out the tickets, and the others count the
// partitioned chunks of each group of rows.
template <class Word, class Lookup, int RANK, int CHUNK, int THREADS, int ROWS, bool UNALIGNED,
          bool STREAMS_TABLES>
__global__ void __launch_bounds__(THREADS, RESIDENT_THREADS / THREADS)
    two_pass(const char* x, char* y, const void* indices,
             const __grid_constant__ TwoPassParams<RANK> params, u32* counters) {
  constexpr int WORD = sizeof(Word), STEPS = CHUNK * WORD / 16 / THREADS;
  constexpr int LOADS = CHUNK / ITEMS_PER_LOAD / THREADS, STAGE_BYTES = CHUNK * WORD + 16;
  const char* tables = (const char*)Lookup::table(indices);
  const int thread = threadIdx.x;

  i32* shared_ticket = (i32*)(shared_memory() + ROWS * STAGE_BYTES);
  if (thread == 0) *shared_ticket = take_ticket(counters);
  __syncthreads();
  const int ticket = *shared_ticket;
  // After the lead, the two passes alternate until every chunk is partitioned.
  const int turn = ticket - params.lead, turns = 2 * (params.tasks - params.lead);
  const bool is_local_sort = turn >= turns || (turn >= 0 && turn % 2 == 0);
  const int task = turn >= turns ? ticket - params.tasks
                   : turn < 0    ? ticket
                                 : turn / 2 + (is_local_sort ? 0 : params.lead);
  const int line = params.band.quotient(task), start = params.chunks.remainder(line) * CHUNK;
  const i64 group = params.chunks.quotient(line) * params.band.value + params.band.remainder(task);
  if (group * ROWS >= params.rows.count) return;
  // A short group repeats its last row.
  const auto location = [&](int row) {
    return locate(min(group * ROWS + row, params.rows.count - 1), params.rows.axes);
  };
  const auto out = [&](int row) { return (Word*)(y + location(row).y); };
  const int words = min(CHUNK, params.length - start);
  u32* partitioned = counters + 1 + group;
  const char* staged[ROWS];

  if (is_local_sort) {
    OutputGather<Word, THREADS, STEPS, UNALIGNED, STREAMS_TABLES> gather;
    const auto head = [&](int row) { return gather.head(out(row) + start, words); };
    gather.fetch((const u16*)tables + start, head(0), words);
    if (thread == 0) wait_for_count(partitioned, params.chunks.value);
    __syncthreads();
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      staged[row] = load_chunk<Word, THREADS, STEPS, UNALIGNED, false>(
          y, location(row).y + (i64)start * WORD, words * WORD, params.rows.y_span,
          shared_memory() + row * STAGE_BYTES);
    }
    wait_for_copies();
    __syncthreads();
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      if (row > 0 && head(row) != head(row - 1))
        gather.fetch((const u16*)tables + start, head(row), words);
      gather.template write<true>(
          staged[row], out(row) + start, words,
          [](const char* from, const auto& indices) { return gather_vector<Word>(from, indices); });
    }
    return;
  }

  // The partition. A warp writes ITEMS_PER_LOAD rounds of 32 consecutive words of the partitioned
  // chunk at a time. A thread finds its word's run by counting the head flags before it, and the
  // run's shift says how far the word moves.
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    staged[row] = load_chunk<Word, THREADS, STEPS, UNALIGNED, true>(
        x, location(row).x + (i64)start * WORD, words * WORD, params.rows.x_span,
        shared_memory() + row * STAGE_BYTES);
  }
  const int lane = thread % WARP, first = thread / WARP * WARP * ITEMS_PER_LOAD + lane;
  constexpr int BATCH = LOADS < MAX_IN_FLIGHT ? LOADS : MAX_IN_FLIGHT;
#pragma unroll 1
  for (int done = 0; done < LOADS; done += BATCH) {
    Vector<u16, ITEMS_PER_LOAD> sends[BATCH];
    i32 shifts[BATCH][ITEMS_PER_LOAD];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      const int at = start / ITEMS_PER_LOAD + (done + b) * THREADS + thread;
      const auto heads = Vector<u32, ITEMS_PER_LOAD>::load<STREAMS_TABLES>(
          (const u32*)(tables + params.heads_at) + at / WARP * ITEMS_PER_LOAD);
      u32 run = __ldg((const u32*)(tables + params.bases_at) + at / WARP);
#pragma unroll
      for (int k = 0; k < ITEMS_PER_LOAD; ++k) {
        shifts[b][k] = __ldg((const i32*)(tables + params.shifts_at) +
                             (run + __popc(heads.word[k] << (WARP - 1 - lane))));
        run += __popc(heads.word[k]);
      }
    }
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      const int at = start / ITEMS_PER_LOAD + (done + b) * THREADS + thread;
      sends[b] = sends[b].template load<STREAMS_TABLES>((const u16*)(tables + params.sends_at) +
                                                        (i64)at * ITEMS_PER_LOAD);
    }
    if (done == 0) __syncthreads();
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const auto vector = gather_vector<Word>(staged[row], sends[b]);
#pragma unroll
        for (int k = 0; k < ITEMS_PER_LOAD; ++k) {
          const int word = (done + b) * THREADS * ITEMS_PER_LOAD + k * WARP;
          store_if(first + word < words, (char*)(out(row) + first + shifts[b][k] + word),
                   vector.word[k]);
        }
      }
    }
  }
  __syncthreads();
  if (thread == 0) increment_count(partitioned);
}
