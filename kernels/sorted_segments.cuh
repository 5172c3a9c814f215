// Reads the segments of a sum from the output of sort.cu. A segment is the items that have one key.
//
// The host does not know the lengths of the segments, so the positions of a long segment's partial
// sums are derived from its start. Level l has room for one partial sum per 32^l / 2 items. A
// segment that needs level l is longer than 32^l items, so it covers enough of that room for its
// pieces.
#pragma once
#include "accumulator.cuh"
#include "lookups.cuh"

constexpr u32 MAX_SEGMENT = 32;

struct SortedParams {
  i64 positions, size, position_bits;  // a group's items and segments, and the bits below a key
  i64 starts_at;  // the byte offset of the CSR offsets, of which each group has size + 1
};

// If HAS_STARTS, each thread is given a segment. Otherwise it is given an item, and takes the
// segment that starts there, if any. Empty segments then have no thread.
template <class Item, bool HAS_STARTS>
struct SortedSegments : LookupDefaults {
  using Arguments = SortedParams;

  const Item* items;
  const u32* starts;
  u32 positions;
  int position_bits;
  Item size;

  __device__ __forceinline__ SortedSegments(const void* table, i64 group,
                                            const SortedParams& params)
      : items((const Item*)table + group * params.positions),
        starts((const u32*)((const char*)table + params.starts_at) + group * (params.size + 1)),
        positions(params.positions),
        position_bits(params.position_bits),
        size(params.size) {}

  __device__ __forceinline__ Item key_at(u32 at) const {
    return __ldg(items + at) >> position_bits;
  }

  __device__ __forceinline__ bool has(u32 at, Item key) const {
    return at < positions && key_at(at) == key;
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

  // Returns the end of the segment that contains item `at`. Most are short, so the search gallops.
  __device__ __forceinline__ u32 end_of(Item key, u32 at) const {
    if constexpr (HAS_STARTS) return __ldg(starts + key + 1);
    u32 step = 1;
    for (; has(at + step, key); step *= 2) at += step;
    return search(key + 1, at + 1, min(at + step, positions));
  }

  // Given a segment on one level, returns the segment of its pieces' sums on the next. `start` is
  // the first item of the original segment.
  __device__ __forceinline__ Segment next_level(const Segment& terms, u32 start, int level) const {
    u32 first = start >> (5 * level - 1);
    for (int below = 1; below < level; ++below) first += positions >> (5 * below - 1);
    return {first, first + (terms.end - terms.first + MAX_SEGMENT - 1) / MAX_SEGMENT, true};
  }

  // Finds the segment whose sum is a position of the output. Returns false if this thread has none.
  template <class Int>
  __device__ __forceinline__ bool of_result(Int number, Segment& segment, i64& key) const {
    if constexpr (HAS_STARTS) {
      segment = {__ldg(starts + number), __ldg(starts + number + 1), false};
    } else {
      key = key_at(number);
      if (key == size || has(number - 1, key)) return false;
      segment = {(u32)number, end_of(key, number), false};
    }
    const u32 first_item = segment.first;
    for (int level = 1; segment.end - segment.first > MAX_SEGMENT; ++level)
      segment = next_level(segment, first_item, level);
    return true;
  }

  // Finds the segment for partial sum `number` of a level. Returns false if that sum is not needed.
  __device__ __forceinline__ bool of_partial_sum(int level, u32 number, Segment& segment) const {
    const u32 covered = 1u << (5 * level - 1), last = number * covered + covered - 1;
    const Item key = key_at(last);
    if (key == size || !(has(last - covered, key) | has(last + covered, key))) return false;
    const u32 first_item = HAS_STARTS ? __ldg(starts + key) : search(key, 0, last);
    segment = {first_item, end_of(key, last), false};
    if (segment.end - segment.first <= 2 * covered) return false;
    for (int below = 1; below < level; ++below) segment = next_level(segment, first_item, below);
    segment.first += (number - first_item / covered) * MAX_SEGMENT;
    segment.end = min(segment.end, segment.first + MAX_SEGMENT);
    return segment.first < segment.end;
  }
};
