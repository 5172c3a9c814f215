// Where a kernel finds its indices. Each kernel takes one of these types as a template argument,
// which is how a permutation becomes a constant of the name expression.
//
// A table is 16-byte aligned, and after its last index it starts over for TABLE_PADDING entries,
// or for all of them if there are fewer. One wide load can so run from one row into the next.
// A table of signed entries has -1 wherever the result is filled with zeros. The kernels for long
// rows and for sums take a Named or RunTime table too, but in a format of their own.
#pragma once
#include "words.cuh"

constexpr int TABLE_PADDING = 32;

template <int... INDICES>
alignas(16) __device__ const u16 literal_table[2 * sizeof...(INDICES) + TABLE_PADDING] = {
    (u16)INDICES..., (u16)INDICES...};

// What most lookups share: a table that the host has checked. Self says where it is.
template <class Self, class Entry>
struct Checked {
  using Index = Entry;
  static constexpr bool IS_TABLE = true, FILLS = is_signed<Entry>;

  template <class Int>
  static __device__ __forceinline__ Int at(const void* given, Int position, Int) {
    return __ldg(Self::table(given) + position);
  }
};

// The indices stand in the name expression.
template <int... INDICES>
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

// A compiled-in table whose entries are signed, or wider than 16 bits.
template <class Entry, class Table>
struct As : Checked<As<Entry, Table>, Entry> {
  static __device__ __forceinline__ const Entry* table(const void* given) {
    return (const Entry*)Table::table(given);
  }
};

// The table is an argument of the launch.
template <class Entry>
struct RunTime : Checked<RunTime<Entry>, Entry> {
  static __device__ __forceinline__ const Entry* table(const void* given) {
    return (const Entry*)given;
  }
};

// A long table that is mostly -1, as a bit for each place and the other entries alone.
// cuperm/_planning/families/sparse.py describes it.
struct Sparse {
  static constexpr bool IS_TABLE = false, FILLS = true;

  // COUNT places of one group, from `first` on
  template <class Int, int COUNT>
  static __device__ __forceinline__ void neighbours(const void* given, Int first, Int length,
                                                    Int (&indices)[COUNT]) {
    const u64 group = __ldg((const u64*)given + (first >> 5));
    const u32* entries = (const u32*)((const u64*)given + ((length - 1 >> 5) + 1));
    const u32 marks = (u32)group >> (first & 31);
    entries += (u32)(group >> 32) + __popc((u32)group) - __popc(marks);
#pragma unroll
    for (int k = 0; k < COUNT; ++k)
      indices[k] = marks >> k & 1 ? (Int)__ldg(entries + __popc(marks & ((1u << k) - 1))) : -1;
  }

  template <class Int>
  static __device__ __forceinline__ Int at(const void* given, Int position, Int length) {
    Int index[1];
    neighbours(given, position, length, index);
    return index[0];
  }
};

// A module's int64 buffer, which may hold anything. It is neither aligned nor padded as a table is.
struct Buffer {
  static constexpr bool IS_TABLE = false, FILLS = false;

  template <class Int>
  static __device__ __forceinline__ Int at(const void* given, Int position, Int length) {
    const i64 entry = __ldg((const i64*)given + position),
              index = entry < 0 ? entry + length : entry;
    return index < 0 ? 0 : min(index, (i64)length - 1);
  }
};

// No axis is looked up.
struct Identity {
  static constexpr bool FILLS = false;
};

// The indices of one pack, out of `packs` along their axis.
template <class Lookup, class Int, int PACK>
__device__ __forceinline__ void look_up(const void* indices, Int pack, Int packs,
                                        Int (&sources)[PACK]) {
  if constexpr (Lookup::IS_TABLE) {
    const auto entries =
        Pack<typename Lookup::Index, PACK>::load(Lookup::table(indices) + pack * PACK);
#pragma unroll
    for (int k = 0; k < PACK; ++k) sources[k] = entries.word[k];
  } else if constexpr (Lookup::FILLS) {
    Lookup::neighbours(indices, pack * PACK, packs * PACK, sources);
  } else {
#pragma unroll
    for (int k = 0; k < PACK; ++k) sources[k] = Lookup::at(indices, pack * PACK + k, packs * PACK);
  }
}
