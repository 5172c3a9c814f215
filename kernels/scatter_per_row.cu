// A scatter of single elements with no sort, for many rows whose results fit in shared memory.
//
// A warp keeps the totals of a tile of rows there, and goes through the terms in order, 32 at a
// time. Of the lanes that have the same target, the first adds all their terms, one after another.
//
// The order of the additions is that of the other kernels. Each position counts the terms of its
// current chunk. When a 33rd arrives, the position is given an Overflow, to which its full chunks
// go.
//
// Word:    One element.
// Lookup:  A TakeIndices.
// Number:  A number type from epilogues.cuh or reductions.cuh.
// BITS:    Enough bits for the number of a tile's positions.
// ITEMS:   Terms that each thread loads at once.
// STACKED: A tile may hold several rows.
// UPDATES: y's own values take part.
#include "assertions.cuh"
#include "axes.cuh"
#include "reductions.cuh"

constexpr u32 CHUNK = 32;
// A position's state is its count, plus this many times the number of its Overflow, from 1.
constexpr u32 COUNTS = 64;
// Finding the next lane of a mask is slow, so beyond this many it is quicker to try them all.
constexpr int FEW = 3;
constexpr int BATCH = 4;  // results that a thread writes at once

// Two levels of partial sums, which is enough for 32^3 terms
template <class Sums>
struct Overflow {
  Sums of_chunks, of_nodes;
  u32 chunks;

  __device__ __forceinline__ void add(const Sums& chunk) {
    if (chunks % CHUNK == 0) {
      of_nodes.add(of_chunks);
      of_chunks = {};
    }
    of_chunks.add(chunk);
    ++chunks;
  }
};

// Returns the lanes that have this lane's target. Of the lanes that share one, at least one is
// `suspect`.
template <int BITS>
__device__ __forceinline__ u32 peers_of(u32 target, u32 suspect) {
  if (__popc(suspect) > FEW) return match_any<BITS>(target);
  u32 peers = 1u << threadIdx.x % WARP;
#pragma unroll 1
  while (suspect) {
    const bool is_peer = target == shuffle(target, __ffs(suspect) - 1);
    const u32 lanes = __ballot_sync(~0u, is_peer);
    if (is_peer) peers = lanes;
    suspect &= ~lanes;
  }
  return peers;
}

// Adds the values of the lanes in a mask, in order. The whole warp must call this.
template <class Sums, class Word>
__device__ __forceinline__ void add_lanes(Sums& total, Word value, u32 lanes) {
#pragma unroll 1
  for (int round = 0; __any_sync(~0u, lanes); ++round, lanes &= lanes - 1) {
    if (round == FEW) {
#pragma unroll 8
      for (int lane = 0; lane < WARP; ++lane) {
        const Word theirs = shuffle(value, lane);
        if (lanes >> lane & 1) total.add(theirs);
      }
      return;
    }
    const Word theirs = shuffle(value, __ffs(lanes) - 1);
    if (lanes) total.add(theirs);
  }
}

// In `axes`, which counts the rows, z is the indices.
template <class Int, int RANK>
struct ScatterPerRowParams : IndexBounds {
  Int rows, x_step, y_step;
  Axis<Int> axes[RANK];
  FastDivmod<i32> row_terms, row_positions;
  i32 tile_rows;
  // A warp's shared memory has the totals, the states, a count of Overflows, and those Overflows.
  i32 states_at, overflows_at, warp_bytes;
};

template <class Word, class Lookup, class Number, class Int, int RANK, int BITS, int ITEMS,
          bool STACKED, bool UPDATES>
__global__ void scatter_per_row(const char* x, char* y, const void* indices,
                                const __grid_constant__ ScatterPerRowParams<Int, RANK> params) {
  using Sums = Accumulator<Number, Word>;
  constexpr u32 SKIPPED = (1 << BITS) - 1;
  // The shuffle tells the compiler that whole warps take each branch on `warp`.
  const int lane = threadIdx.x % WARP, warp = shuffle(threadIdx.x / WARP, 0);
  const Int first_row = ((Int)blockIdx.x * (blockDim.x / WARP) + warp) * params.tile_rows;
  if (first_row >= params.rows) return;
  const int rows = min((Int)params.tile_rows, params.rows - first_row);
  const int terms = rows * params.row_terms.value;
  char* own = shared_memory() + warp * params.warp_bytes;
  Sums* totals = (Sums*)own;
  u16* states = (u16*)(own + params.states_at);
  auto* overflows = (Overflow<Sums>*)(own + params.overflows_at) - 1;

  typename Lookup::Entry entries[ITEMS];
  Word loaded[ITEMS];
  const auto row_of = [&](int term) { return STACKED ? params.row_terms.quotient(term) : 0; };
  const auto load = [&](int first) {
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      const int term = min(first + k * WARP + lane, terms - 1), row = row_of(term);
      const Int position = term - row * params.row_terms.value;
      const auto location = locate<Int>(first_row + row, params.axes);
      entries[k] =
          __ldg((const typename Lookup::Entry*)((const char*)indices +
                                                (location.z + position * (Int)params.step)));
      loaded[k] = __ldg((const Word*)(x + (location.x + position * params.x_step)));
    }
  };
  load(0);
  for (int at = 16 * lane; at < params.overflows_at; at += 16 * WARP) *(uint4*)(own + at) = {};

  bool is_valid = true;
#pragma unroll 1
  for (int first = 0; first < terms; first += ITEMS * WARP) {
    u32 targets[ITEMS];
    Word values[ITEMS];
#pragma unroll
    for (int k = 0, term = first + lane; k < ITEMS; ++k, term += WARP) {
      const int target = Lookup::template position_of<int>(entries[k], params);
      is_valid &= target != OUT_OF_RANGE;
      const bool is_skipped = target < 0 || term >= terms;
      targets[k] = is_skipped ? SKIPPED : row_of(term) * params.row_positions.value + target;
      values[k] = loaded[k];
    }
    if (first + ITEMS * WARP < terms) load(first + ITEMS * WARP);
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      const bool is_term = targets[k] != SKIPPED;
      const u32 target = is_term ? targets[k] : 0, half = target % 2 * 16;
      __syncwarp();
      Sums total = totals[target];
      u32 state = states[target];
      __syncwarp();
      // Each lane counts its term. One that finds the count changed has the target of another lane.
      const bool repeats =
          is_term && (u16)(atomicAdd((u32*)states + target / 2, 1 << half) >> half) != state;
      const u32 unusual = __ballot_sync(~0u, repeats || (is_term && state & CHUNK));
      __syncwarp();
      if (!unusual) {
        total.add(values[k]);
        if (is_term) totals[target] = total;
        continue;
      }
      const u32 peers = peers_of<BITS>(targets[k], unusual);
      if constexpr (is_last<Number>) {
        if (is_term && peers >> lane == 1) totals[target] = Sums::of(values[k]), states[target] = 1;
        continue;
      }
      const u32 rank = __popc(peers & (1u << lane) - 1), led = is_term && rank == 0 ? peers : 0;
      // These lanes' terms begin the next chunk of their position.
      const u32 later = __ballot_sync(~0u, is_term && state % COUNTS + rank >= CHUNK);
      if (led & ~later) total.add(values[k]);
      add_lanes(total, values[k], led & led - 1 & ~later);
      state += __popc(led & ~later);
      if (later) {
        if (led & later) {
          u32 number = state / COUNTS;
          if (!number) {
            number = atomicAdd((u32*)(own + params.overflows_at) - 1, 1) + 1;
            overflows[number] = {};
          }
          overflows[number].add(total);
          total = {}, state = number * COUNTS + __popc(led & later);
        }
        add_lanes(total, values[k], led & later);
      }
      if (led) totals[target] = total, states[target] = state;
    }
  }
  __syncwarp();

  const int positions = rows * params.row_positions.value;
  const auto in_y = [&](int at) {
    const int row = STACKED ? params.row_positions.quotient(at) : 0;
    const Int position = at - row * params.row_positions.value;
    return y + (locate<Int>(first_row + row, params.axes).y + position * params.y_step);
  };
#pragma unroll 1
  for (int first = lane; first < positions; first += BATCH * WARP) {
    Word before[BATCH];
    u32 counts[BATCH];
    Sums results[BATCH];
#pragma unroll
    for (int k = 0; k < BATCH; ++k) {
      const int at = min(first + k * WARP, positions - 1);
      counts[k] = states[at], results[k] = totals[at];
      before[k] = load_if(UPDATES && counts[k] && at == first + k * WARP, (const Word*)in_y(at));
    }
#pragma unroll
    for (int k = 0, at = first; k < BATCH; ++k, at += WARP) {
      if (counts[k] >= COUNTS) {
        Overflow<Sums> overflow = overflows[counts[k] / COUNTS];
        counts[k] = counts[k] % COUNTS + CHUNK * overflow.chunks;
        overflow.add(results[k]);
        results[k] = overflow.of_nodes;
        results[k].add(overflow.of_chunks);
      }
      store_if(at < positions && (!UPDATES || counts[k]), in_y(min(at, positions - 1)),
               result_of<UPDATES>(results[k], counts[k], before[k]));
    }
  }
  assert_indices<Lookup>(is_valid);
}
