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
  u32 start, end;

  __device__ __forceinline__ u32 length() const { return end - start; }
};

template <class Item_>
struct SortedSegments : LookupDefaults {
  using Arguments = SortedParams;
  using Item = Item_;
  using Start = WordOf<sizeof(Item) / 2>;  // narrow items are for short groups

  const SortedParams& params;
  const Item* items;
  const Start* starts;
  const u32 positions;

  __device__ __forceinline__ SortedSegments(const void* table, i64 group,
                                            const SortedParams& params)
      : params(params),
        items((const Item*)table + group * params.positions),
        starts((const Start*)((const char*)table + params.starts_at) + group * params.starts),
        positions(params.positions) {}

  // A skipped term has the size as its key.
  __device__ __forceinline__ Item key_at(u32 at) const {
    return __ldg(items + at) >> (int)params.position_bits;
  }

  __device__ __forceinline__ u32 position_of(u32 low_bits) const {
    return low_bits & (1u << (int)params.position_bits) - 1;
  }

  __device__ __forceinline__ u32 low_bits_at(u32 at) const {
    return __ldg((const u32*)(items + at));
  }

  __device__ __forceinline__ u32 position_at(u32 at) const { return position_of(low_bits_at(at)); }

  __device__ __forceinline__ bool has(u32 at, Item key) const {
    return at < positions && key_at(at) == key;
  }

  // Whether a term that is not skipped has its key at this distance too, before or after it.
  __device__ __forceinline__ bool reaches(Item key, u32 at, u32 distance) const {
    return (has(at - distance, key) | has(at + distance, key)) && key != (Item)params.size;
  }

  // Returns the first item from `low` on whose key is at least `key`, or else `high`.
  __device__ __forceinline__ u32 search(Item key, u32 low, u32 high) const {
    while (low < high) {
      const u32 middle = low + (high - low) / 2;
      if (key_at(middle) < key) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  // The same for a long range, in a third of the round trips to memory. Each step probes several
  // items, most of which neighbouring threads probe too.
  __device__ __forceinline__ u32 search_far(Item key, u32 low, u32 high) const {
    constexpr u32 PARTS = 8, NEAR = 16;
    while (high - low > NEAR) {
      const u32 part = (high - low) / PARTS;
      u32 below = 0;
#pragma unroll
      for (u32 k = 1; k < PARTS; ++k) below += key_at(low + k * part) < key;
      low += below * part;
      if (below + 1 < PARTS) high = low + part;
    }
    return search(key, low, high);
  }

  // Finds the segment of an item, without the offsets.
  __device__ __forceinline__ Range segment_around(Item key, u32 at) const {
    constexpr u32 USUAL = 128;
    const u32 before = at - min(at, USUAL), after = min(at + USUAL, positions);
    const bool starts_far = before > 0 && has(before, key), ends_far = has(after, key);
    const u32 start = search_far(key, starts_far ? 0 : before, starts_far ? positions : at);
    return {start, search_far(key + 1, ends_far ? 0 : at, ends_far ? positions : after)};
  }

  // Finds a segment from the CSR offsets.
  template <bool MAY_BE_COARSE = true>
  __device__ __forceinline__ Range segment_of(Item key) const {
    const int coarse_bits = MAY_BE_COARSE ? params.coarse_bits : 0;
    u32 start = __ldg(starts + (key >> coarse_bits)),
        end = __ldg(starts + (key >> coarse_bits) + 1);
    if (coarse_bits) start = search(key, start, end), end = search(key + 1, start, end);
    return {start, end};
  }

  // Finds the segment that starts at an item, without the offsets. It is empty if there is none. Of
  // a segment longer than `limit`, only some length beyond that is found.
  __device__ __forceinline__ Range segment_from(u32 start, Item key, u32 limit) const {
    if (key == (Item)params.size || has(start - 1, key)) return {};
    u32 at = start, step = 1;  // most segments are short, so the search gallops
    for (; step <= limit && has(at + step, key); step *= 2) at += step;
    return {start, search(key + 1, at + 1, min(at + step, positions))};
  }

  // The number of slots below a level
  __device__ __forceinline__ u32 slots_below(int level) const {
    u32 slots = 0;
#pragma unroll 1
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
};
