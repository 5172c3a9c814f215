// Where a kernel finds its indices. Each kernel takes one of these types as a template argument,
// which is how a permutation becomes a constant of the name expression.
//
// A table is 16-byte aligned, and after its last index it starts over for TABLE_PADDING entries,
// or for all of them if there are fewer. One wide load can so run from one row into the next.
// The kernels for long rows take a Named or RunTime table too, but in a format of their own.
#pragma once
#include "words.cuh"

constexpr int TABLE_PADDING = 32;

template <u16... INDICES>
alignas(16) __device__ const u16 literal_table[2 * sizeof...(INDICES) + TABLE_PADDING] = {
    INDICES..., INDICES...};

// What most lookups share: a table that the host has checked. Self says where it is.
template <class Self, class Entry>
struct Checked {
  using Index = Entry;
  static constexpr bool IS_TABLE = true;

  template <class Int>
  static __device__ __forceinline__ Int at(const void* given, Int position, Int) {
    return __ldg(Self::table(given) + position);
  }
};

// The indices stand in the name expression.
template <u16... INDICES>
struct Literal : Checked<Literal<INDICES...>, u16> {
  static __device__ __forceinline__ const u16* table(const void*) {
    return literal_table<INDICES...>;
  }
};

// The name expression names an array that is appended to the source, since a long list of template
// arguments compiles in quadratic time. It is a string, which parses twice as fast as a list.
template <const char16_t* TABLE>
struct Named : Checked<Named<TABLE>, u16> {
  static __device__ __forceinline__ const u16* table(const void*) { return (const u16*)TABLE; }
};

// The table is an argument of the launch.
template <class Entry>
struct RunTime : Checked<RunTime<Entry>, Entry> {
  static __device__ __forceinline__ const Entry* table(const void* given) {
    return (const Entry*)given;
  }
};

// A module's int64 buffer, which may hold anything. It is neither aligned nor padded as a table is.
struct Buffer {
  static constexpr bool IS_TABLE = false;

  template <class Int>
  static __device__ __forceinline__ Int at(const void* given, Int position, Int length) {
    const i64 entry = __ldg((const i64*)given + position),
              index = entry < 0 ? entry + length : entry;
    return index < 0 ? 0 : min(index, (i64)length - 1);
  }
};

// No axis is looked up.
struct Identity {};
