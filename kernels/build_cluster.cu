// Builds the tables of cluster.cu from device indices, which give each word of x its position in y.
//
// Each piece of a chunk is a counting sort. A block counts the piece's words by receiving block and
// by bank, and reserves room in the receivers' inboxes. Every word's position then follows from
// those counts. The order in which the atomics arrive changes the tables, but not the permutation
// that they represent.
//
// Placing the words takes most of the time, and there are often fewer pieces than SMs. So gridDim.y
// blocks all count one piece, and each places only the runs for some of the receivers. They must
// agree, so the indices must not change during the launch.
//
// Repeated indices could overfill an inbox, so a run that finds no room is not sent.
//
// Word and ROWS are those of cluster.cu.
#include "long_rows.cuh"
#include "lookups.cuh"

constexpr int THREADS = 1024, BANKS = 32, MAX_BLOCKS = 16;

// cuperm/_planning/tables/cluster.py describes the tables. They must be zero at the launch.
struct BuildClusterParams : IndexBounds {
  FastDivmod<i32> chunk;                              // words per block of the cluster
  i32 blocks, pieces, piece, vectors, inbox_vectors;  // see ClusterTables in that file
  i32 sends_at, addresses_at, totals_at;              // byte offsets in the tables
};

// Each array has an entry for each receiver, in the order in which this block sends to them.
struct Runs {
  u32 words[MAX_BLOCKS][BANKS + 1];  // the padding keeps the receivers in different banks
  u32 vectors[MAX_BLOCKS];           // a run's length
  u32 in_inbox[MAX_BLOCKS];          // if placed here, its start in the inbox or NOT_SENT
  u32 listed;                        // the words that this block places
};

// One of those words: its position in the piece, and its rank among those of its run and bank.
struct alignas(4) Listed {
  u16 word, rank;
};

template <class Word, class Lookup, int ROWS>
__global__ void __launch_bounds__(THREADS)
    build_cluster(const char* targets, char* tables, const void*, const BuildClusterParams params) {
  constexpr int VECTOR = 16 / sizeof(Word);
  Runs& runs = *(Runs*)shared_memory();
  Listed* list = (Listed*)(&runs + 1);
  const int thread = threadIdx.x, sender = blockIdx.x / params.pieces;
  const int skipped = blockIdx.x % params.pieces * params.piece;
  const int start = sender * params.chunk.value + skipped;
  const int words = min(params.piece, min(params.chunk.value - skipped, (int)params.size - start));
  const auto bank_of = [](u32 word) -> int { return word * (sizeof(Word) / ROWS) / 4 % BANKS; };
  const auto turn_of = [&](int target) {
    return (params.chunk.quotient(target) - sender - 1) & (params.blocks - 1);
  };
  const auto receiver_of = [&](int turn) { return (sender + 1 + turn) & (params.blocks - 1); };
  const auto is_own = [&](int turn) { return (turn & (gridDim.y - 1)) == blockIdx.y; };

  int target[VECTOR];
#pragma unroll
  for (int k = 0; k < VECTOR; ++k) {
    if (k * THREADS + thread < words)
      target[k] = Lookup::at(targets, start + k * THREADS + thread, params);
  }
  if (thread == 0) runs.listed = 0;
  if (thread < MAX_BLOCKS * BANKS) runs.words[thread / BANKS][thread % BANKS] = 0;
  __syncthreads();
#pragma unroll
  for (int k = 0, word = thread; k < VECTOR; ++k, word += THREADS) {
    if (word >= words) break;
    const int turn = turn_of(target[k]);
    const u32 rank = atomicAdd(&runs.words[turn][bank_of(word)], 1);
    if (is_own(turn)) list[atomicAdd(&runs.listed, 1)] = {(u16)word, (u16)rank};
  }
  __syncthreads();

  if (thread < params.blocks) {
    u32 count = 0;
    for (int b = 0; b < BANKS; ++b) count += runs.words[thread][b];
    const u32 vectors = runs.vectors[thread] = (count + VECTOR - 1) / VECTOR;
    if (is_own(thread)) {
      u32* total = (u32*)(tables + params.totals_at) + receiver_of(thread);
      const u32 in_inbox = atomicAdd(total, 16 * vectors) / 16;
      const bool fits = in_inbox + vectors <= params.inbox_vectors;
      if (!fits) atomicAdd(total, -16 * vectors);
      runs.in_inbox[thread] = fits ? in_inbox : NOT_SENT;
    }
  }
  __syncthreads();

  const auto vectors_before = [&](int turn) {
    u32 vectors = 0;
#pragma unroll
    for (int earlier = 0; earlier < MAX_BLOCKS; ++earlier)
      vectors += earlier < turn ? runs.vectors[earlier] : 0;
    return vectors;
  };
  u32* addresses = (u32*)(tables + params.addresses_at) + blockIdx.x * params.vectors;
  u16* sends = (u16*)(tables + params.sends_at) + blockIdx.x * params.vectors * VECTOR;
  if (blockIdx.y == 0 && thread >= vectors_before(params.blocks) && thread < params.vectors)
    addresses[thread] = NOT_SENT;
#pragma unroll 1
  for (u32 at = thread; at < runs.listed; at += THREADS) {
    const auto [word, rank] = list[at];
    const int to = Lookup::at(targets, start + word, params), turn = turn_of(to);
    const u32 vectors = runs.vectors[turn], first = vectors_before(turn);
    // A run takes one word from each bank in turn.
    u32 in_run = 0;
    for (int b = 0; b < BANKS; ++b)
      in_run += min(runs.words[turn][b], (u32)rank + (b < bank_of(word)));
    // The vectors that one warp sends get all their first words, then their second, and so on.
    const u32 warp = (first + in_run / VECTOR) / WARP * WARP;
    const u32 begin = max(warp, first) - first, width = min(warp + WARP - first, vectors) - begin;
    const u32 in_warp = in_run - begin * VECTOR, vector = begin + in_warp % width;
    const u32 element = in_warp / width, in_inbox = runs.in_inbox[turn] + vector;
    const bool is_sent = runs.in_inbox[turn] != NOT_SENT;
    if (is_sent) ((u16*)tables)[to] = in_inbox * VECTOR + element;
    if constexpr (VECTOR > 1) sends[(first + vector) * VECTOR + element] = word;
    const u32 address =
        receiver_of(turn) * RECEIVER + 16 * in_inbox + (VECTOR == 1) * word * SOURCE;
    if (element == 0) addresses[first + vector] = is_sent ? address : NOT_SENT;
  }
}
