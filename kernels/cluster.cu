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
// If there is room for two inboxes, a block writes one row of y halfway through sending the next.
// By then the vectors have usually arrived, and the other blocks' inboxes are usually free.
//
// Rows of bytes are limited by the gathers, so they go in pairs. A word is then a byte of each row,
// and one gather from the inbox serves both.
//
// BLOCKS:    Blocks per cluster.
// THREADS:   Threads per block.
// PIECES:    Pieces per chunk.
// ITEMS:     Vectors that a thread sends for each piece.
// STEPS:     Vectors that a thread stores for each chunk.
// STAGES:    Pieces in the ring buffer.
// INBOXES:   1 or 2.
// ROWS:      Rows that a cluster handles in one round: 2 for pairs, and otherwise 1.
// UNALIGNED: Some row of x or y does not start or end on a multiple of 16 bytes.
#include "long_rows.cuh"
#include "lookups.cuh"

// cuperm/_planning/tables/cluster.py describes the tables.
template <int RANK>
struct ClusterParams {
  LongRows<RANK> rows;
  i32 length, chunk, piece;               // the words in a row, a chunk and a piece
  i32 vectors;                            // the most vectors that one piece sends
  i32 stage_bytes, inbox_bytes;           // the sizes of one row's stage and of an inbox
  i32 sends_at, addresses_at, totals_at;  // byte offsets in the tables, which start with `gathers`
};

constexpr int MBARRIERS_BYTES = 128, LINE = 128;

// A part of a row of x on its way to a stage, where each byte keeps its address modulo LINE.
struct Piece {
  const char* from;
  char* to;
  int bytes;
};

// Returns what TMA must load of a piece. That is the aligned vectors that cover it, from the start
// of a cache line, where TMA is faster. At the ends of x it is the vectors within the piece, and
// the other words are copied at once.
template <class Element>
__device__ __forceinline__ Piece aligned_part(Piece piece, const char* x, Span<i64> span) {
  const auto [from, stage, bytes] = piece;
  if (bytes == 0) return piece;
  int begin = -(int)((u64)from % LINE), end = bytes + -(u64)(from + bytes) % 16;
  char* to = stage - begin;
  if (!span.contains(from - x + begin, end - begin)) {
    begin = min((int)(-(u64)from % 16), bytes);
    end = bytes - (bytes - begin) % 16;
    copy_words<Element>(to, from, 0, begin);
    copy_words<Element>(to, from, end, bytes);
  }
  return {from + begin, to + begin, end - begin};
}

// Reads the staged word that index k names. The indices are stored two to a register.
template <class Word, int COUNT>
__device__ __forceinline__ Word word_at(const char* staged, const Vector<u16, COUNT>& indices,
                                        int k) {
  return load_indexed<Word>(staged, indices.reg[k / 2], k % 2);
}

// Packs two 2-byte words, or four bytes, into a register. Through a `Vector`'s union, that takes up
// to three times as many instructions.
__device__ __forceinline__ u32 joined(u32 low, u32 high) { return __byte_perm(low, high, 0x5410); }

__device__ __forceinline__ u32 joined(u32 a, u32 b, u32 c, u32 d) {
  return joined(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40));
}

// Gathers 16 bytes, in words of at least 2.
template <class Word, int COUNT>
__device__ __forceinline__ auto gather_vector(const char* staged,
                                              const Vector<u16, COUNT>& indices) {
  const auto at = [&](int k) { return word_at<Word>(staged, indices, k); };
  Vector<Word, COUNT> vector;
#pragma unroll
  for (int k = 0; k < (COUNT < 4 ? COUNT : 4); ++k) {
    if constexpr (sizeof(Word) >= 4) vector.word[k] = at(k);
    else vector.reg[k] = joined(at(2 * k), at(2 * k + 1));
  }
  return vector;
}

// Gathers a vector of pairs from two staged rows of bytes.
__device__ __forceinline__ uint4 gather_pairs(const char* first, const char* second,
                                              const Vector<u16, 8>& indices) {
  Vector<u32, 4> pairs;
#pragma unroll
  for (int k = 0; k < 8; k += 2) {
    pairs.word[k / 2] =
        joined(word_at<u8>(first, indices, k), word_at<u8>(second, indices, k),
               word_at<u8>(first, indices, k + 1), word_at<u8>(second, indices, k + 1));
  }
  return pairs.access[0];
}

// Gathers a chunk of pairs, and stores its bytes to those of the two rows that are not null.
template <int THREADS, int STEPS, bool UNALIGNED>
__device__ __forceinline__ void write_pairs(
    const OutputGather<u16, THREADS, STEPS, UNALIGNED>& gather, const char* inbox, int head,
    int words, u8* first, u8* second) {
  gather.each(head, words, [&](int at, const Vector<u16, 8>& indices) {
    const auto pairs = gather_vector<u16>(inbox, indices);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Vector<u8, 8> bytes;
#pragma unroll
      for (int k = 0; k < 2; ++k)
        bytes.reg[k] = __byte_perm(pairs.reg[2 * k], pairs.reg[2 * k + 1], row ? 0x7531 : 0x6420);
      if (u8* to = row ? second : first; !UNALIGNED || to) bytes.store(to + at);
    }
  });
  if (const int at = gather.single_word(head, words); UNALIGNED && at < words) {
    if (first) first[at] = inbox[2 * gather.single];
    if (second) second[at] = inbox[2 * gather.single + 1];
  }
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
          int STEPS, int STAGES, int INBOXES, int ROWS, bool UNALIGNED>
__global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(THREADS, 1)
    cluster(const char* x, char* y, const void* indices,
            const __grid_constant__ ClusterParams<RANK> params) {
  using Element = WordOf<sizeof(Word) / ROWS>;
  constexpr int VECTOR = 16 / sizeof(Word), ELEMENT = sizeof(Element);
  const char* tables = (const char*)Lookup::table(indices);
  const int thread = threadIdx.x, block = blockIdx.x % BLOCKS;
  const u32 rows = params.rows.count, own = blockIdx.x / BLOCKS, clusters = gridDim.x / BLOCKS;
  const u32 all_rounds = (rows - 1) / ROWS + 1, first = own * all_rounds / clusters;
  const u32 rounds =
      UNALIGNED ? (own + 1) * all_rounds / clusters - first : (all_rounds - own - 1) / clusters + 1;
  const auto location_in = [&](u32 round, int row) {
    // The last of an odd number of rows is paired with itself.
    u32 at = min((UNALIGNED ? first + round : own + round * clusters) * ROWS + row, rows - 1);
    // Rows that are VECTOR apart have the same alignment, so in this order the indices of the
    // output gather seldom have to be reloaded.
    if (const u32 odd = rows - 1 | 1; UNALIGNED && at < odd) {
#pragma unroll
      for (int k = 1; k < VECTOR; k *= 2) at = min(2 * at, 2 * at - odd);  // at * VECTOR % odd
    }
    return locate<i64>(at, params.rows.axes);
  };
  const int start = block * params.chunk, words = min(params.chunk, params.length - start);

  Mbarrier* loaded = (Mbarrier*)shared_memory();
  Mbarrier* received = loaded + STAGES;
  char* stages = shared_memory() + MBARRIERS_BYTES;
  // `turn` counts this block's pieces across all of its rounds.
  const auto stage = [&](u32 turn, int row) {
    return stages + (turn % STAGES * ROWS + row) * params.stage_bytes;
  };
  const auto inbox = [&](u32 round) {
    return stages + STAGES * ROWS * params.stage_bytes + round % INBOXES * params.inbox_bytes;
  };

  const auto load = [&](u32 turn) {
    if (turn / PIECES >= rounds) return;
    const int skipped = turn % PIECES * params.piece;
    const int bytes = max(0, min(params.piece, words - skipped)) * ELEMENT;
    Piece pieces[ROWS];
    u32 expected = 0;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const char* from = x + location_in(turn / PIECES, row).x + (start + skipped) * ELEMENT;
      pieces[row] = {from, stage(turn, row), bytes};
      if (UNALIGNED) pieces[row] = aligned_part<Element>(pieces[row], x, params.rows.x_span);
      expected += pieces[row].bytes;
    }
    fence_tma();
    loaded[turn % STAGES].expect(expected);
#pragma unroll
    for (const Piece& piece : pieces) {
      if (piece.bytes) loaded[turn % STAGES].load(piece.to, piece.from, piece.bytes);
    }
  };
  if (thread == 0) {
    for (int k = 0; k < STAGES + INBOXES; ++k) loaded[k].init();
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
  const u32 received_bytes = __ldg((const u32*)(tables + params.totals_at) + block);
  OutputGather<Word, THREADS, STEPS, UNALIGNED> gather;
  int head = UNALIGNED ? -1 : 0;
  if constexpr (!UNALIGNED) gather.fetch((const u16*)tables + start, head, words);

  const auto send = [&](u32 round, int piece, const Offsets<i64>(&offsets)[ROWS]) {
    const u32 turn = round * PIECES + piece;
    const auto staged = [&](int row) {
      return stage(turn, row) + (UNALIGNED ? (u64)(x + offsets[row].x) % LINE : 0);
    };
    loaded[turn % STAGES].wait(turn / STAGES);
#pragma unroll
    for (int i = piece * ITEMS; i < (piece + 1) * ITEMS; ++i) {
      keep_packed(addresses[i]);
      if (addresses[i] == NOT_SENT) continue;
      uint4 vector;
      if constexpr (ROWS == 2) vector = gather_pairs(staged(0), staged(1), sends[i]);
      else vector = gather_vector<Word>(staged(0), sends[i]).access[0];
      received[round % INBOXES].send(addresses[i] / RECEIVER, inbox(round) + addresses[i] % SOURCE,
                                     vector);
    }
    __syncthreads();
    // The warps take turns at refilling the stage, so that none of them is always behind.
    if (thread == turn % (THREADS / WARP) * WARP) load(turn + STAGES);
  };

  Element* out[ROWS] = {};  // this block's chunks of the rows that it writes next
  const auto align_to = [&](const Element* chunk) {
    if (UNALIGNED && head != gather.head(chunk, words))
      gather.fetch((const u16*)tables + start, head = gather.head(chunk, words), words);
  };
  const auto turn_to = [&](const Offsets<i64>(&offsets)[ROWS]) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) out[row] = (Element*)(y + offsets[row].y) + start;
    align_to(out[0]);
  };
  const auto write = [&](u32 round) {
    keep_packed(gather.vectors);
    if (received_bytes) received[round % INBOXES].wait(round / INBOXES);
    if constexpr (ROWS == 1) {
      gather.template write<false>(
          inbox(round), out[0], words,
          [](const char* from, const auto& indices) { return gather_vector<Word>(from, indices); });
    } else {
      const bool are_alike = gather.head(out[1], words) == head;
      write_pairs(gather, inbox(round), head, words, out[0], are_alike ? out[1] : nullptr);
      if (!are_alike) {
        align_to(out[1]);
        keep_packed(gather.vectors);
        write_pairs(gather, inbox(round), head, words, nullptr, out[1]);
      }
    }
  };

  constexpr int LAG = INBOXES - 1, WRITES_AFTER = (PIECES - 1) / INBOXES;
#pragma unroll 1
  for (u32 round = 0; round < rounds + LAG; ++round) {
    const bool is_sending = !LAG || round < rounds;
    Offsets<i64> offsets[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) offsets[row] = location_in(round, row);
    if (!LAG) turn_to(offsets);
    keep_packed(sends);
    // An mbarrier phase that expects no bytes would complete at once, while other threads are still
    // waiting for the previous phase.
    if (thread == 0 && received_bytes && is_sending)
      received[round % INBOXES].expect(received_bytes);
    cluster_wait();  // until this round's inbox is free in every block
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      if (is_sending) send(round, piece, offsets);
      if (piece != WRITES_AFTER) continue;
      if (round >= LAG) write(round - LAG);
      cluster_arrive();
      if (LAG && is_sending) turn_to(offsets);
    }
  }
  cluster_wait();
}
