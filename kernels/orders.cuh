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

// The indices stand in the name expression.
template <u16... INDICES>
struct Literal {
  using Index = u16;
  static __device__ __forceinline__ const Index* table(const void*) { return literal_table<INDICES...>; }
};

// The name expression names an array that is appended to the source, since a long list of template
// arguments compiles in quadratic time. It is a string, which parses twice as fast as a list.
template <const char16_t* TABLE>
struct Named {
  using Index = u16;
  static __device__ __forceinline__ const Index* table(const void*) { return (const Index*)TABLE; }
};

// The table is an argument of the launch.
template <class Entry>
struct RunTime {
  using Index = Entry;
  static __device__ __forceinline__ const Index* table(const void* given) { return (const Index*)given; }
};
