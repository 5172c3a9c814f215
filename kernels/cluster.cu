// Permutes long rows with a thread-block cluster, through distributed shared memory.
//
// It is chosen when a contiguous row is too long for one block's shared memory. Each block owns one
// chunk of the row, in both x and y. It loads its chunk of x piece by piece, gathers each piece
// into 16-byte vectors whose words all go to the same block, and sends those to that block's inbox,
// a buffer in its shared memory. When its own inbox is full, it gathers its chunk of y from there.
// Global memory sees one coalesced read and one coalesced write. A block has read its chunk before
// it writes it, so x and y may be the same array.
//
// The tables are as large as a row, so the kernel is persistent: a cluster loads them into
// registers once and then handles row after row, while TMA loads the next pieces into a ring
// buffer.
//
// BLOCKS:    Blocks per cluster.
// THREADS:   Threads per block.
// PIECES:    Pieces per chunk.
// ITEMS:     Vectors that a thread sends for each piece.
// STEPS:     Vectors that a thread stores for each chunk.
// STAGES:    Pieces in the ring buffer.
// UNALIGNED: Some row of x or y does not start or end on a multiple of 16 bytes.
#include "long_rows.cuh"
#include "lookups.cuh"

// cuperm/_planning/tables/cluster.py describes the tables.
template <int RANK>
struct ClusterParams {
  LongRows<RANK> rows;
  i32 length, chunk, piece;               // the words in a row, a chunk and a piece
  i32 vectors;                            // the most vectors that one piece sends
  i32 stage_bytes;                        // the size of one stage of the ring buffer
  i32 sends_at, addresses_at, totals_at;  // byte offsets in the tables, which start with `gathers`
};

constexpr int MBARRIERS_BYTES = 128;

// Starts a TMA load of bytes of x. Each byte keeps its address modulo 16.
template <class Word, bool UNALIGNED>
__device__ __forceinline__ void load_piece(const char* x, i64 offset, int bytes, Span<i64> span,
                                           char* stage, Mbarrier& mbarrier) {
  const char* from = x + offset;
  int begin = 0, end = bytes;
  if (UNALIGNED && bytes > 0) {
    begin = -(int)((u64)from % 16);
    end += -(u64)(from + bytes) % 16;
    stage -= begin;
    if (!span.contains(offset + begin, end - begin)) {
      begin = min((int)(-(u64)from % 16), bytes);
      end = bytes - (bytes - begin) % 16;
      copy_words<Word>(stage, from, 0, begin);
      copy_words<Word>(stage, from, end, bytes);
    }
  }
  fence_tma();
  mbarrier.expect(end - begin);
  if (end > begin) mbarrier.load(stage + begin, from + begin, end - begin);
}

template <int COUNT, int SIZE>
__device__ __forceinline__ void keep_packed(Vector<u16, COUNT> (&vectors)[SIZE]) {
  if constexpr (COUNT > 1) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) {
#pragma unroll
      for (int k = 0; k < COUNT / 2; ++k) keep_packed(vectors[i].reg[k]);
    }
  }
}

template <class Word, class Lookup, int RANK, int BLOCKS, int THREADS, int PIECES, int ITEMS,
          int STEPS, int STAGES, bool UNALIGNED>
__global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(THREADS, 1)
    cluster(const char* x, char* y, const void* indices,
            const __grid_constant__ ClusterParams<RANK> params) {
  constexpr int WORD = sizeof(Word), VECTOR = 16 / WORD;
  const char* tables = (const char*)Lookup::table(indices);
  const int thread = threadIdx.x, block = blockIdx.x % BLOCKS;
  const u32 rows = params.rows.count, own = blockIdx.x / BLOCKS, clusters = gridDim.x / BLOCKS;
  const u32 first = own * rows / clusters;
  const u32 rounds =
      UNALIGNED ? (own + 1) * rows / clusters - first : (rows - own - 1) / clusters + 1;
  const auto location_in = [&](u32 round) {
    if (!UNALIGNED) return locate<i64>(own + round * clusters, params.rows.axes);
    // Rows that are VECTOR apart have the same alignment, so in this order the indices of the
    // output gather seldom have to be reloaded.
    const u32 at = first + round, odd = rows - 1 | 1;
    return locate<i64>(at < odd ? at * VECTOR % odd : at, params.rows.axes);
  };
  const int start = block * params.chunk, words = min(params.chunk, params.length - start);

  Mbarrier* loaded = (Mbarrier*)shared_memory();
  Mbarrier& received = loaded[STAGES];
  char* stages = shared_memory() + MBARRIERS_BYTES;
  char* inbox = stages + STAGES * params.stage_bytes;

  // `turn` counts this block's pieces across all of its rows.
  const auto load = [&](u32 turn) {
    if (turn / PIECES >= rounds) return;
    const int skipped = turn % PIECES * params.piece;
    const i64 offset = location_in(turn / PIECES).x + (start + skipped) * WORD;
    const int bytes = max(0, min(params.piece, words - skipped)) * WORD;
    load_piece<Word, UNALIGNED>(x, offset, bytes, params.rows.x_span,
                                stages + turn % STAGES * params.stage_bytes, loaded[turn % STAGES]);
  };
  if (thread == 0) {
    for (int stage = 0; stage <= STAGES; ++stage) loaded[stage].init();
#pragma unroll 1
    for (int turn = 0; turn < STAGES; ++turn) load(turn);
  }
  cluster_arrive();

  Vector<u16, VECTOR> sends[PIECES * ITEMS];
  u32 addresses[PIECES * ITEMS];
#pragma unroll
  for (int i = 0; i < PIECES * ITEMS; ++i) {
    // A piece's last vector is never sent, so spare threads use that one.
    const int vector = (block * PIECES + i / ITEMS) * params.vectors +
                       min(i % ITEMS * THREADS + thread, params.vectors - 1);
    if constexpr (VECTOR > 1) {
      sends[i] = sends[i].load((const u16*)(tables + params.sends_at) + vector * VECTOR);
    }
    addresses[i] = __ldg((const u32*)(tables + params.addresses_at) + vector);
    if constexpr (VECTOR == 1) sends[i].word[0] = addresses[i] % RECEIVER / SOURCE;
  }
  const u32 inbox_bytes = __ldg((const u32*)(tables + params.totals_at) + block);
  OutputGather<Word, THREADS, STEPS, UNALIGNED> gather;
  int head = UNALIGNED ? -1 : 0;
  if constexpr (!UNALIGNED) gather.fetch((const u16*)tables + start, head, words);

#pragma unroll 1
  for (u32 round = 0; round < rounds; ++round) {
    const auto location = location_in(round);
    Word* out = (Word*)(y + location.y) + start;
    if (UNALIGNED && head != gather.head(out, words)) {
      head = gather.head(out, words);
      gather.fetch((const u16*)tables + start, head, words);
    }
    keep_packed(sends);
    keep_packed(gather.vectors);
    // An mbarrier phase that expects no bytes would complete at once, while other threads are still
    // waiting for the previous phase.
    if (thread == 0 && inbox_bytes) received.expect(inbox_bytes);
    cluster_wait();  // until every inbox is free

#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const u32 turn = round * PIECES + piece;
      const char* staged = stages + turn % STAGES * params.stage_bytes +
                           (UNALIGNED ? (u64)(x + location.x) % 16 : 0);
      loaded[turn % STAGES].wait(turn / STAGES);
#pragma unroll
      for (int i = piece * ITEMS; i < (piece + 1) * ITEMS; ++i) {
        keep_packed(addresses[i]);
        if (addresses[i] == NOT_SENT) continue;
        received.send(addresses[i] / RECEIVER, inbox + addresses[i] % SOURCE,
                      gather_vector<Word>(staged, sends[i]).access[0]);
      }
      __syncthreads();
      if (thread == 0) load(turn + STAGES);
    }

    if (inbox_bytes) received.wait(round);
    gather.template write<false>(inbox, out, words);
    cluster_arrive();
  }
  cluster_wait();
}
