// A stable radix sort of a scatter's terms by their targets. sorted_segments.cuh describes its
// items.
//
// Each group is sorted separately. The items start in order of position, and the sort keeps that
// order among equal keys, which makes the sums deterministic.
//
// A block sorts whole groups in shared memory if they fit in its tile. Longer groups take two
// launches per digit: each block first builds a histogram of its share, and then scatters that
// share. The first histogram also finds out whether the keys are sorted already, and writes the
// table for as long as they are. In that case the later launches do nothing.
//
// Word:   The type of an item.
// Lookup: A Terms for the first digit. For the others it is NoLookup, and x holds items.
// STEP:   Which of those three jobs this launch does.
// BITS:   The width of a digit. A block has at least one thread for each value of a digit.
// ITEMS:  Items per thread.
#include "scan.cuh"
#include "terms.cuh"

enum Step { WHOLE, HISTOGRAM, SCATTER };

// A block needs the counts of all blocks before it. They are also added up for each band of this
// many blocks, so that it has few to read.
constexpr int BAND = 16;

template <class Arguments, class Int>
struct SortParams : Arguments {
  Int items;                    // items in all groups together
  FastDivmod<Int> positions;    // items per group
  FastDivmod<Int> blocks;       // blocks per group, unless groups are sorted whole
  Int share;                    // items per block
  Int size;                     // the key of a skipped term
  Int position_bits, key_bits;  // the widths of an item's two fields
  Int first_bit, end_bit;       // the range of bits that this launch sorts by
  Int bands_at, flag_at;        // in `counts`: this digit's bands, and the flag for unsorted keys
};

template <class Item, int BITS, int ITEMS>
struct Sorter {
  static constexpr int DIGITS = 1 << BITS;

  u32* totals = (u32*)shared_memory();
  u32* starts = totals + WARP;            // where each digit's run starts in the tile
  u32* shifts = starts + DIGITS;          // from a position in the tile to one in the group
  u16* counts = (u16*)(shifts + DIGITS);  // one count for each warp and digit
  Item* tile = (Item*)(counts + blockDim.x / WARP * DIGITS);

  struct Run {
    u32 start, length;
  };

  static __device__ __forceinline__ u32 digit_of(Item item, int bit) {
    return (u32)(item >> bit) % DIGITS;
  }

  // Writes the items to the tile, sorted by the digit at `bit`. Returns the run of the digit that
  // equals this thread's number.
  __device__ __forceinline__ Run sort(const Item (&items)[ITEMS], int bit) const {
    const int lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
    u16* own = counts + threadIdx.x / WARP * DIGITS;
    for (int vector = lane; vector < DIGITS / 8; vector += WARP) ((uint4*)own)[vector] = {};
    u32 ranks[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      const u32 digit = digit_of(items[k], bit), peers = match_any<BITS>(digit);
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
      const u32 digit = digit_of(items[k], bit);
      tile[starts[digit] + own[digit] + ranks[k]] = items[k];
    }
    return run;
  }
};

// Stands in for a Terms once the items exist.
struct NoTerms {
  __device__ __forceinline__ void assert_valid() const {}
};

template <class Lookup, class Params>
__device__ __forceinline__ auto terms_of(const void* indices, const void* source,
                                         const Params& all) {
  if constexpr (Lookup::IS_ON_DEVICE) return Lookup(indices, source, all);
  else return NoTerms();
}

// `counts` has one count for each block and digit, and then the bands and the flag, which must be
// zero before the first launch. The sort also zeroes the two u32 that follow the items of `table`.
template <class Word, class Lookup, class Int, Step STEP, int BITS, int ITEMS>
__global__ void __launch_bounds__(STEP == WHOLE ? 1024 : 512, 1)
    sort(const char* x, char* y, const void* indices,
         const __grid_constant__ SortParams<typename Lookup::Arguments, Int> params,
         const void* source, Word* table, u32* counts) {
  constexpr int DIGITS = 1 << BITS;
  constexpr bool IS_FIRST = Lookup::IS_ON_DEVICE;
  const Sorter<Word, BITS, ITEMS> sorter;
  auto terms = terms_of<Lookup>(indices, source, params);
  const int thread = threadIdx.x, threads = blockDim.x, bit = params.first_bit;
  const Int group = STEP == WHOLE ? 0 : params.blocks.quotient(blockIdx.x);
  const Int block = blockIdx.x - group * params.blocks.value;
  const Int origin = group * params.positions.value, begin = block * params.share;
  const int count =
      min(params.share, (STEP == WHOLE ? params.items : params.positions.value) - begin);
  const Int bands = (params.blocks.value - 1) / BAND + 1;
  u32* band_counts = counts + (params.bands_at + group * bands * DIGITS + thread);
  if (IS_FIRST && blockIdx.x == 0 && thread < 2) ((u32*)(table + params.items))[thread] = 0;

  const auto fetch_at = [&](int at) {
    if constexpr (IS_FIRST) return terms.entries_of(origin + begin + at);
    // A scatter is the last to read its items, and the ones that it writes should stay in L2.
    else if constexpr (STEP == SCATTER) return __ldcs((const Word*)x + origin + begin + at);
    else return __ldg((const Word*)x + origin + begin + at);
  };
  const auto item_from = [&](auto fetched, int at) -> Word {
    if constexpr (IS_FIRST) {
      const Int target = terms.target_from(fetched);
      // The group's number within the tile goes above the key.
      const Int in_tile = STEP == WHOLE ? params.positions.quotient(at) : 0;
      const Word key = (Word)in_tile << params.key_bits | (target < 0 ? params.size : target);
      return key << params.position_bits |
             (STEP == WHOLE ? params.positions.remainder(at) : begin + at);
    } else {
      return fetched;
    }
  };
  // A tile is fetched one iteration before its items are made, which keeps all loads in flight.
  decltype(fetch_at(0)) fetched[ITEMS];
  const auto fetch = [&](int done) {
#pragma unroll
    for (int k = 0, at = done + first_item<ITEMS>(); k < ITEMS; ++k, at += WARP)
      fetched[k] = fetch_at(min(at, count - 1));
  };
  // Spare items have every bit set, so they stay last.
  Word items[ITEMS];
  const auto make_items = [&](int done) {
#pragma unroll
    for (int k = 0, at = done + first_item<ITEMS>(); k < ITEMS; ++k, at += WARP)
      items[k] = item_from(fetched[k], at) | (at < count ? 0 : ~Word{});
  };
  const auto store = [&](int done, Word kept) {
#pragma unroll
    for (int k = 0, at = done + first_item<ITEMS>(); k < ITEMS; ++k, at += WARP) {
      if (at < count) table[origin + begin + at] = items[k] & kept;
    }
  };

  if constexpr (STEP == WHOLE) {
    fetch(0);
    make_items(0);
#pragma unroll 1
    for (int by = bit; by < params.end_bit; by += BITS) {
      sorter.sort(items, by);
      __syncthreads();
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) items[k] = sorter.tile[first_item<ITEMS>() + k * WARP];
    }
    store(0, ~Word{} >> (8 * sizeof(Word) - params.key_bits - params.position_bits));
  } else if constexpr (STEP == HISTOGRAM) {
    if (!IS_FIRST && !counts[params.flag_at]) return;
    fetch(0);
    if (thread < DIGITS) sorter.starts[thread] = 0;
    __syncthreads();
    bool is_sorted = IS_FIRST;
#pragma unroll 1
    for (int done = 0; done < count; done += ITEMS * threads) {
      make_items(done);
      if (done + ITEMS * threads < count) fetch(done + ITEMS * threads);
#pragma unroll
      for (int k = 0, at = done + first_item<ITEMS>(); k < ITEMS; ++k, at += WARP) {
        if (at < count) atomicAdd(sorter.starts + sorter.digit_of(items[k], bit), 1);
      }
      if (!is_sorted) continue;
      const int lane = thread % WARP, before = min(done + first_item<ITEMS>() - lane, count) - 1;
      Word previous = begin + before >= 0 ? item_from(fetch_at(before), before) : 0;
      bool descends = false;
#pragma unroll
      for (int k = 0; k < ITEMS; previous = items[k++])
        descends |= shuffle(lane == WARP - 1 ? previous : items[k], lane + WARP - 1) > items[k];
      is_sorted = !__any_sync(~0u, descends);
      if (is_sorted) store(done, ~Word{});
    }
    if (__syncthreads_or(!is_sorted) && IS_FIRST && thread == 0) counts[params.flag_at] = 1;
    if (thread < DIGITS) {
      counts[(i64)blockIdx.x * DIGITS + thread] = sorter.starts[thread];
      atomicAdd(band_counts + block / BAND * DIGITS, sorter.starts[thread]);
    }
  } else if (__ldg(counts + params.flag_at)) {
    fetch(0);
    // Each thread tracks one digit. `next` is where this block's next item with that digit goes.
    u32 next = 0, in_group = 0;
    if (thread < DIGITS) {
#pragma unroll
      for (int back = 1; back < BAND; ++back)
        next += load_if(back <= block % BAND, counts + ((i64)blockIdx.x - back) * DIGITS + thread);
#pragma unroll 8
      for (Int band = 0; band < bands; ++band) {
        const u32 theirs = __ldg(band_counts + band * DIGITS);
        in_group += theirs;
        if (band < block / BAND) next += theirs;
      }
    }
    next += exclusive_scan(in_group, sorter.totals);
#pragma unroll 1
    for (int done = 0; done < count; done += ITEMS * threads) {
      make_items(done);
      const auto run = sorter.sort(items, bit);
      if (thread < DIGITS) sorter.shifts[thread] = next - run.start;
      next += run.length;
      if (done + ITEMS * threads < count) fetch(done + ITEMS * threads);
      __syncthreads();
#pragma unroll
      for (int k = 0, at = thread; k < ITEMS; ++k, at += threads) {
        const Word item = sorter.tile[at];
        const u32 to = at + sorter.shifts[sorter.digit_of(item, bit)];
        store_if(at < count - done, y + (u64)(origin + to) * sizeof(Word), item);
      }
    }
  }
  if constexpr (STEP != SCATTER) terms.assert_valid();
}
