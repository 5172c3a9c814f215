// Where a kernel finds its indices. Each kernel takes one of these types as a template argument,
// which is how a permutation becomes a constant of the name expression.
//
// A table is 16-byte aligned, and after its last index it starts over for TABLE_PADDING entries
// (or all of them, if there are fewer). One wide load can so run from a row's end into the next row.
#pragma once
#include "words.cuh"

constexpr int TABLE_PADDING = 32;

template <u16... INDICES>
alignas(16) __device__ const u16 literal_table[2 * sizeof...(INDICES) + TABLE_PADDING] = {
    INDICES..., INDICES...};

// Indices that the host has checked.
template <class Entry>
struct Checked {
  using Index = Entry;
  static constexpr bool IS_TABLE = true;
  template <class Int> static __device__ __forceinline__ Int in_bounds(Index index, Int) { return index; }
};

// The indices stand in the name expression.
template <u16... INDICES>
struct Literal : Checked<u16> {
  static __device__ __forceinline__ const Index* table(const void*) { return literal_table<INDICES...>; }
};

// The name expression names an array that is appended to the source, since a long list of template
// arguments compiles in quadratic time. It is a string, which parses twice as fast as a list.
template <const char16_t* TABLE>
struct Named : Checked<u16> {
  static __device__ __forceinline__ const Index* table(const void*) { return (const Index*)TABLE; }
};

// The table is an argument of the launch.
template <class Entry>
struct RunTime : Checked<Entry> {
  static __device__ __forceinline__ const Entry* table(const void* given) { return (const Entry*)given; }
};

// A module's int64 buffer, which may hold anything. It is neither aligned nor padded as a table is.
struct Buffer {
  using Index = i64;
  static constexpr bool IS_TABLE = false;
  static __device__ __forceinline__ const Index* table(const void* given) { return (const Index*)given; }

  template <class Int>
  static __device__ __forceinline__ Int in_bounds(Index index, Int length) {
    if (index < 0) index += length;
    return index < 0 ? 0 : min(index, (i64)length - 1);
  }
};
