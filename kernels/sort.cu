// A stable radix sort of device indices, for the segmented sum of a backward pass.
// sorted_segments.cuh reads the result.
//
// Each group of rows that shares its indices is sorted separately. An item has an index, its key,
// in the high bits, and that index's position in the low bits. The items start in order of
// position, and the sort keeps that order among equal keys, which makes the sums deterministic. An
// index that selects zero gets the axis's size as its key.
//
// A block sorts whole groups in shared memory if they fit in its tile. Longer groups take two
// launches per digit: each block first builds a histogram of its share, and then scatters that
// share.
//
// Word:  The type of an item.
// STEP:  Which of those three jobs this launch does.
// ITEMS: Items per thread.
#include "axes.cuh"
#include "lookups.cuh"
#include "ptx.cuh"
#include "scan.cuh"

constexpr int BITS = 8, DIGITS = 1 << BITS;

enum Step { WHOLE, HISTOGRAM, SCATTER };

// `axes` has the axes of the positions and then those of the groups. Their x is the indices.
template <class Arguments, class Int, int RANK>
struct SortParams : Arguments {
  Int items;                    // items in all groups together
  FastDivmod<Int> positions;    // items per group
  FastDivmod<Int> blocks;       // blocks per group, unless groups are sorted whole
  Int share;                    // items per block
  Int position_bits, key_bits;  // the widths of an item's two fields
  Int first_bit, end_bit;       // the range of bits that this launch sorts by
  Axis<Int> axes[RANK];
};

template <class Item, int ITEMS>
struct Sorter {
  u32* totals = (u32*)shared_memory();
  u32* starts = totals + WARP;    // where each digit's run starts in the tile
  u32* shifts = starts + DIGITS;  // from a position in the tile to one in the group, per digit
  u32* counts = shifts + DIGITS;  // one count for each warp and digit
  Item* tile = (Item*)(counts + blockDim.x / WARP * DIGITS);

  struct Run {
    u32 start, length;
  };

  // Writes the items to the tile, sorted by the digit at `bit`. Returns the run of the digit that
  // equals this thread's number.
  __device__ __forceinline__ Run sort(const Item (&items)[ITEMS], int bit) const {
    const int lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
    u32* own = counts + threadIdx.x / WARP * DIGITS;
    for (int digit = lane; digit < DIGITS; digit += WARP) own[digit] = 0;
    u32 ranks[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      const u32 digit = (items[k] >> bit) % DIGITS, peers = match_any<BITS>(digit);
      __syncwarp();
      ranks[k] = own[digit] + __popc(peers & ((1u << lane) - 1));
      __syncwarp();
      if (peers >> lane == 1) own[digit] = ranks[k] + 1;
    }
    __syncthreads();

    // An exclusive scan turns each warp's count into the number of items in earlier warps.
    Run run = {};
    if (threadIdx.x < DIGITS) {
#pragma unroll 8
      for (int w = 0; w < warps; ++w) {
        const u32 count = counts[w * DIGITS + threadIdx.x];
        counts[w * DIGITS + threadIdx.x] = run.length;
        run.length += count;
      }
    }
    run.start = exclusive_scan(run.length, totals);
    if (threadIdx.x < DIGITS) starts[threadIdx.x] = run.start;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      const u32 digit = (items[k] >> bit) % DIGITS;
      tile[starts[digit] + own[digit] + ranks[k]] = items[k];
    }
    return run;
  }
};

// x holds the indices for the first digit, and items for the later ones. A block must have at least
// DIGITS threads, and `counts` has DIGITS entries per block.
template <class Word, class Lookup, class Int, int RANK, Step STEP, int ITEMS>
__global__ void __launch_bounds__(1024, 1)
    sort(const char* x, char* y, const void*,
         const SortParams<typename Lookup::Arguments, Int, RANK> params, u32* counts) {
  const Sorter<Word, ITEMS> sorter;
  const int thread = threadIdx.x, threads = blockDim.x, bit = params.first_bit;
  const Int group = STEP == WHOLE ? 0 : params.blocks.quotient(blockIdx.x);
  const Int block = blockIdx.x - group * params.blocks.value;
  const Int origin = group * params.positions.value, begin = block * params.share;
  const int count =
      min(params.share, (STEP == WHOLE ? params.items : params.positions.value) - begin);

  // Spare items have every bit set, so they stay last.
  Word items[ITEMS];
  const auto load = [&](int done) {
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      const int at = done + first_item<ITEMS>() + k * WARP;
      const Int number = begin + min(at, count - 1);
      if constexpr (Lookup::IS_ON_DEVICE) {
        const i64 index =
            Lookup::template at<Int>(x + locate(origin + number, params.axes).x, 0, params);
        // The group's number within the tile goes above the key.
        const Int in_tile = STEP == WHOLE ? params.positions.quotient(at) : 0;
        const Word key = (Word)in_tile << params.key_bits | (index < 0 ? params.size : index);
        items[k] =
            key << params.position_bits | (STEP == WHOLE ? params.positions.remainder(at) : number);
      } else {
        items[k] = __ldg((const Word*)x + origin + number);
      }
      if (at >= count) items[k] = ~Word{};
    }
  };

  if constexpr (STEP == WHOLE) {
    load(0);
#pragma unroll 1
    for (int by = bit; by < params.end_bit; by += BITS) {
      sorter.sort(items, by);
      __syncthreads();
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) items[k] = sorter.tile[first_item<ITEMS>() + k * WARP];
    }
    const Word kept = ~Word{} >> (8 * sizeof(Word) - params.key_bits - params.position_bits);
#pragma unroll
    for (int k = 0, at = first_item<ITEMS>(); k < ITEMS; ++k, at += WARP) {
      if (at < count) ((Word*)y)[begin + at] = items[k] & kept;
    }
  } else if constexpr (STEP == HISTOGRAM) {
    if (thread < DIGITS) sorter.counts[thread] = 0;
    __syncthreads();
#pragma unroll 1
    for (int done = 0; done < count; done += ITEMS * threads) {
      load(done);
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) {
        if (done + first_item<ITEMS>() + k * WARP < count)
          atomicAdd(sorter.counts + (items[k] >> bit) % DIGITS, 1);
      }
    }
    __syncthreads();
    if (thread < DIGITS) counts[(i64)blockIdx.x * DIGITS + thread] = sorter.counts[thread];
  } else {
    load(0);
    // Each thread tracks one digit. `next` is where this block's next item with that digit goes.
    u32 next = 0, in_group = 0;
    if (thread < DIGITS) {
#pragma unroll 16
      for (Int other = 0; other < params.blocks.value; ++other) {
        const u32 theirs = __ldg(counts + (i64)(blockIdx.x - block + other) * DIGITS + thread);
        in_group += theirs;
        if (other < block) next += theirs;
      }
    }
    next += exclusive_scan(in_group, sorter.totals);
#pragma unroll 1
    for (int done = 0; done < count; done += ITEMS * threads) {
      const auto run = sorter.sort(items, bit);
      if (thread < DIGITS) sorter.shifts[thread] = next - run.start;
      next += run.length;
      if (done + ITEMS * threads < count) load(done + ITEMS * threads);
      __syncthreads();
      for (int at = thread; at < min(ITEMS * threads, count - done); at += threads) {
        const Word item = sorter.tile[at];
        ((Word*)y)[origin + (u32)(at + sorter.shifts[(item >> bit) % DIGITS])] = item;
      }
    }
  }
}
