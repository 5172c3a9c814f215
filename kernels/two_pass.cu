// A row of any length in two passes, with the intermediate in the row's own place in y.
//
// Chosen when a contiguous row is too long for a cluster, or the GPU has none. The first pass
// deals: a block loads a chunk of x and writes it out sorted by the chunk of y that each word is
// bound for, as one run into each. The second settles: a block loads a chunk of y, and writes it
// back in order. All loads are whole chunks and all stores are runs.
//
// One launch does both, and settles a row as soon after dealing it as it can without waiting, so
// the intermediate of a row of a few MB is still in L2; x and the finished y stream past it. A
// block gets its task from a ticket, and waits only for lower tickets, which running blocks hold:
// no schedule can deadlock.
#include "long_rows.cuh"
#include "lookups.cuh"

// cuperm/_planning/kernels/two_pass.py describes the tables.
template <int RANK>
struct PassesShape {
  LongRows<RANK> rows;
  i64 sends_at, marks_at, firsts_at, shifts_at;  // bytes into the tables, which start with takes
  i32 length;
  i32 tasks;  // of each pass
  i32 lead;   // deals before the first settle
  // Tasks go through a band of rows, then along the row, then on to the next band. A band's rows
  // so share one read of the tables from DRAM.
  Divisor<i32> band, chunks;
  i32 unused;
};

constexpr int RESIDENT_THREADS = 1024;  // on an SM, which leaves each 64 registers

// Loads of indices that a thread has in flight while it deals. From sm_100 on, more would spill.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 1000
constexpr int MOST_IN_FLIGHT = 4;
#else
constexpr int MOST_IN_FLIGHT = 2;
#endif

// Starts loading the aligned slots that cover a chunk. Every byte keeps its address modulo 16.
// STREAMS tells L2 to evict them first. That takes a way through registers.
template <class Word, int THREADS, int STEPS, bool RAGGED, bool STREAMS>
__device__ __forceinline__ const char* load_chunk(const char* array, i64 offset, int bytes,
                                                  Span<i64> span, char* stage) {
  const char* from = array + offset;
  const int skew = RAGGED ? (u64)from % 16 : 0, first = 16 * (int)threadIdx.x - skew;
  char* staged = stage + skew;
  const auto is_whole = [&](int at) { return !RAGGED || span.holds(offset + at, 16); };
  uint4 slots[STEPS + RAGGED];
#pragma unroll
  for (int step = 0, at = first; step < STEPS + RAGGED; ++step, at += 16 * THREADS) {
    if (!is_whole(at)) copy_words<Word>(staged, from, max(at, 0), min(at + 16, bytes));
    else if (!STREAMS) copy_async<16>(staged + at, from + at, at < bytes);
    else if (at < bytes) slots[step] = __ldcs((const uint4*)(from + at));
  }
#pragma unroll
  for (int step = 0, at = first; step < STEPS + RAGGED; ++step, at += 16 * THREADS) {
    if (STREAMS && at < bytes && is_whole(at)) *(uint4*)(staged + at) = slots[step];
  }
  return staged;
}

// CHUNK:  in words.
// ROWS:   that a block takes together, for one read of the tables. They are a stack.
// RAGGED: rows of x or y do not all start and end on a multiple of 16 bytes.
// STREAMS_TABLES: L2 evicts them first, to keep the intermediate.
// `counters` are zero at the launch: the tickets, then the chunks dealt in each stack.
template <class Word, class Lookup, int RANK, int CHUNK, int THREADS, int ROWS, bool RAGGED,
          bool STREAMS_TABLES>
__global__ void __launch_bounds__(THREADS, RESIDENT_THREADS / THREADS)
    two_pass(const char* x, char* y, const void* planned,
           const __grid_constant__ PassesShape<RANK> shape, u32* counters) {
  constexpr int WORD = sizeof(Word), STEPS = CHUNK * WORD / 16 / THREADS;
  constexpr int HANDS = CHUNK / HAND / THREADS, STAGE_BYTES = CHUNK * WORD + 16;
  const char* tables = (const char*)Lookup::table(planned);
  const int thread = threadIdx.x;

  i32* ticket = (i32*)(shared_memory() + ROWS * STAGE_BYTES);
  if (thread == 0) *ticket = take_ticket(counters);
  __syncthreads();
  const int mine = *ticket;
  // After the lead, the passes take turns until every chunk is dealt.
  const int turn = mine - shape.lead, turns = 2 * (shape.tasks - shape.lead);
  const bool settles = turn >= turns || (turn >= 0 && turn % 2 == 0);
  const int task = turn >= turns ? mine - shape.tasks
                   : turn < 0    ? mine
                                 : turn / 2 + (settles ? 0 : shape.lead);
  const int line = shape.band.quotient(task), start = shape.chunks.remainder(line) * CHUNK;
  const i64 stack = shape.chunks.quotient(line) * shape.band.value + shape.band.remainder(task);
  if (stack * ROWS >= shape.rows.count) return;
  // A short stack repeats its last row.
  const auto place = [&](int row) {
    return locate(min(stack * ROWS + row, shape.rows.count - 1), shape.rows.axes);
  };
  const auto out = [&](int row) { return (Word*)(y + place(row).y); };
  const int words = min(CHUNK, shape.length - start);
  u32* dealt = counters + 1 + stack;
  const char* staged[ROWS];

  if (settles) {
    Takes<Word, THREADS, STEPS, RAGGED, STREAMS_TABLES> takes;
    const auto head = [&](int row) { return takes.head(out(row) + start, words); };
    takes.fetch((const u16*)tables + start, head(0), words);
    if (thread == 0) wait_for_count(dealt, shape.chunks.value);
    __syncthreads();
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      staged[row] = load_chunk<Word, THREADS, STEPS, RAGGED, false>(
          y, place(row).y + (i64)start * WORD, words * WORD, shape.rows.y_span,
          shared_memory() + row * STAGE_BYTES);
    }
    wait_for_copies();
    __syncthreads();
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      if (row > 0 && head(row) != head(row - 1))
        takes.fetch((const u16*)tables + start, head(row), words);
      takes.template write<true>(staged[row], out(row) + start, words);
    }
    return;
  }

  // A warp deals HAND rounds of 32 neighbouring words of the sorted chunk at a time. A thread finds
  // its word's run by counting the marks before it, and the run says how far its words move.
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    staged[row] = load_chunk<Word, THREADS, STEPS, RAGGED, true>(
        x, place(row).x + (i64)start * WORD, words * WORD, shape.rows.x_span,
        shared_memory() + row * STAGE_BYTES);
  }
  const int lane = thread % WARP, first = thread / WARP * WARP * HAND + lane;
  constexpr int BATCH = HANDS < MOST_IN_FLIGHT ? HANDS : MOST_IN_FLIGHT;
#pragma unroll 1
  for (int done = 0; done < HANDS; done += BATCH) {
    Pack<u16, HAND> sends[BATCH];
    i32 shifts[BATCH][HAND];
#pragma unroll
    for (int hand = 0; hand < BATCH; ++hand) {
      const int at = start / HAND + (done + hand) * THREADS + thread;
      const auto marks = Pack<u32, HAND>::load<STREAMS_TABLES>(
          (const u32*)(tables + shape.marks_at) + at / WARP * HAND);
      u32 run = __ldg((const u32*)(tables + shape.firsts_at) + at / WARP);
#pragma unroll
      for (int k = 0; k < HAND; ++k) {
        shifts[hand][k] = __ldg((const i32*)(tables + shape.shifts_at) +
                                (run + __popc(marks.word[k] << (WARP - 1 - lane))));
        run += __popc(marks.word[k]);
      }
    }
#pragma unroll
    for (int hand = 0; hand < BATCH; ++hand) {
      const int at = start / HAND + (done + hand) * THREADS + thread;
      sends[hand] = sends[hand].template load<STREAMS_TABLES>(
          (const u16*)(tables + shape.sends_at) + (i64)at * HAND);
    }
    if (done == 0) __syncthreads();
#pragma unroll
    for (int hand = 0; hand < BATCH; ++hand) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const auto pack = gather_pack<Word>(staged[row], sends[hand]);
#pragma unroll
        for (int k = 0; k < HAND; ++k) {
          const int word = (done + hand) * THREADS * HAND + k * WARP;
          store_if(first + word < words, (char*)(out(row) + first + shifts[hand][k] + word),
                   pack.word[k]);
        }
      }
    }
  }
  __syncthreads();
  if (thread == 0) count_up(dealt);
}
