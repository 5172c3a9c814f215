// Reads the table of a scatter, which sort.cu and segments.cu write. Its items are the terms of
// each group (see terms.cuh), sorted by target. An item has the target, its key, in the high bits,
// and the term's position in the low bits. A segment is the items that have one key.
//
// A segment of more than CHUNK items is long. It is added in chunks, whose sums are the partial
// sums of level 1. Those are added in chunks too, and so on. The host does not know the lengths of
// the segments, so the slots of a segment's partial sums are derived from its start. Level l has
// one slot per 32^l / 2 items. A segment that needs level l is longer than 32^l items, so it covers
// enough slots for its chunks.
#pragma once
#include "lookups.cuh"

constexpr u32 CHUNK = 32;

// A chunk of a long segment. A chunk of items gives a partial sum of level 1, and a node is a chunk
// of those.
struct alignas(16) Chunk {
  u32 start, length;  // of the whole segment
  u32 number;         // within the segment
  u32 group;
};

// The members that end in "_at" are byte offsets in the table, which begins with the items.
struct SortedParams {
  i64 positions, size;  // a group's items and segments
  i64 position_bits;
  // Each group has this many CSR offsets, one for every 2^coarse_bits segments and one for the end.
  i64 starts, coarse_bits, starts_at;
  i64 counts_at, chunks_at, nodes_at;  // the lengths of the two lists of Chunks, and the lists
};

struct Range {
  u32 start, length;
};

template <class Item_>
struct SortedSegments : LookupDefaults {
  using Arguments = SortedParams;
  using Item = Item_;

  const SortedParams& params;
  const Item* items;
  const u32* starts;
  const u32 positions;

  __device__ __forceinline__ SortedSegments(const void* table, i64 group,
                                            const SortedParams& params)
      : params(params),
        items((const Item*)table + group * params.positions),
        starts((const u32*)((const char*)table + params.starts_at) + group * params.starts),
        positions(params.positions) {}

  // A skipped term has the size as its key.
  __device__ __forceinline__ Item key_at(u32 at) const {
    return __ldg(items + at) >> (int)params.position_bits;
  }

  __device__ __forceinline__ u32 position_at(u32 at) const {
    return __ldg((const u32*)(items + at)) & (1u << (int)params.position_bits) - 1;
  }

  __device__ __forceinline__ bool has(u32 at, Item key) const {
    return at < positions && key_at(at) == key;
  }

  // Returns the first item from `low` on whose key is at least `key`, or else `high`. Each step
  // probes PROBES items at once, which trades loads for latency.
  template <int PROBES = 1>
  __device__ __forceinline__ u32 search(Item key, u32 low, u32 high) const {
    while (low < high) {
      const u32 first = low, step = (high - low) / (PROBES + 1);
#pragma unroll
      for (int k = 1; k <= PROBES; ++k) {
        const u32 at = first + k * step;
        if (key_at(at) < key) low = at + 1;
        else high = min(high, at);
      }
    }
    return low;
  }

  // Finds a segment from the CSR offsets.
  __device__ __forceinline__ Range segment_of(Item key) const {
    const u32* around = starts + (key >> (int)params.coarse_bits);
    u32 start = __ldg(around), end = __ldg(around + 1);
    if (params.coarse_bits) start = search(key, start, end), end = search(key + 1, start, end);
    return {start, end - start};
  }

  // Finds the segment that starts at an item, without the offsets. It is empty if there is none.
  __device__ __forceinline__ Range segment_from(u32 start, Item key) const {
    if (key == (Item)params.size || has(start - 1, key)) return {};
    u32 at = start, step = 1;  // most segments are short, so the search gallops
    for (; has(at + step, key); step *= 2) at += step;
    return {start, search(key + 1, at + 1, min(at + step, positions)) - start};
  }

  // The number of slots below a level
  __device__ __forceinline__ u32 slots_below(int level) const {
    u32 slots = 0;
    for (int below = 1; below < level; ++below) slots += positions >> (5 * below - 1);
    return slots;
  }

  // The slot of a segment's first partial sum on a level
  __device__ __forceinline__ u32 first_slot(int level, u32 start) const {
    return slots_below(level) + (start >> (5 * level - 1));
  }

  // The number of a segment's partial sums on a level. Level 0 is its terms.
  static __device__ __forceinline__ u32 sums_on(int level, u32 length) {
    return (length - 1ull >> 5 * level) + 1;
  }

  // Finds the chunk whose sum goes to slot `slot` of a level, counted from that level's first.
  // `find(key, item)` gives the segment around an item. Returns false if the slot is unused.
  template <class Find>
  __device__ __forceinline__ bool chunk_for(int level, u32 slot, Chunk& chunk, Find find) const {
    const u32 covered = 1u << (5 * level - 1), last = slot * covered + covered - 1;
    const Item key = key_at(last);
    if (!(has(last - covered, key) | has(last + covered, key)) || key == (Item)params.size)
      return false;
    const Range segment = find(key, last);
    chunk = {segment.start, segment.length, slot - segment.start / covered};
    return segment.length > 2 * covered && chunk.number < sums_on(level, segment.length);
  }
};
