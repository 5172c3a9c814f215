// A row spread over a thread-block cluster, whose blocks exchange runs through shared memory.
//
// Chosen when a contiguous row is too long for one block. Each block owns one chunk of the row, in
// x and in y. It loads its chunk of x piece by piece, gathers each piece into packs whose words are
// all bound for one block, and sends those to that block's inbox. When its own inbox is full, it
// gathers its chunk of y from there. Global memory sees one coalesced read and one coalesced write,
// and a block has read its chunk before it writes it, so x and y may be the same array.
//
// The tables are as large as the row, so a cluster loads them into registers once and then takes
// row after row, while the copy engine keeps a ring of STAGES pieces ahead of it.
#include "long_rows.cuh"
#include "lookups.cuh"

// cuperm/_planning/kernels/cluster.py describes the tables.
template <int RANK>
struct ClusterParams {
  LongRows<RANK> rows;
  i32 length, chunk, piece;  // in words
  i32 vectors;               // that a piece sends, at most
  i32 stage_bytes;
  i32 sends_at, addresses_at, totals_at;  // bytes into the tables, which start with the takes
};

constexpr int MBARRIERS_BYTES = 128;

// Starts loading bytes of x so that each keeps its address modulo 16.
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

// ITEMS:  packs of a piece that a thread sends.
// STEPS:  packs of a chunk that a thread stores.
// UNALIGNED: rows of x or y do not all start and end on a multiple of 16 bytes.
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
    // Rows that are VECTOR apart have one alignment, so in this order the takes seldom change.
    const u32 at = first + round, odd = rows - 1 | 1;
    return locate<i64>(at < odd ? at * VECTOR % odd : at, params.rows.axes);
  };
  const int start = block * params.chunk, words = min(params.chunk, params.length - start);

  Mbarrier* loaded = (Mbarrier*)shared_memory();
  Mbarrier& received = loaded[STAGES];
  char* stages = shared_memory() + MBARRIERS_BYTES;
  char* inbox = stages + STAGES * params.stage_bytes;

  // Turns count this block's pieces through all its rows.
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
    // A piece's last pack goes nowhere.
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
    // A phase with no bytes would end at once, while other threads still wait for the last one.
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
