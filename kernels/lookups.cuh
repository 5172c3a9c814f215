// Where a kernel finds its indices. Each kernel takes one of these types as a template argument,
// which is how a permutation becomes a constant of the name expression.
//
// A table is 16-byte aligned, and after its last index it starts over for TABLE_PADDING entries,
// or for all of them if there are fewer. One wide load can so run from one row into the next.
// A table of signed entries has -1 wherever the result is filled with zeros. The kernels for long
// rows and for sums take a Named or RunTime table too, but in a format of their own.
#pragma once
#include "vectors.cuh"

constexpr int TABLE_PADDING = 32;

template <int... INDICES>
alignas(16) __device__ const u16 literal_table[2 * sizeof...(INDICES) + TABLE_PADDING] = {
    (u16)INDICES..., (u16)INDICES...};

// A kernel's shape starts with its lookup's Arguments, of which most have none.
struct LookupDefaults {
  struct Arguments {};
  static constexpr bool IS_TABLE = false, IS_ON_DEVICE = false, FILLS = false, SCATTERS = false;
  static constexpr bool HAS_SECTIONS = false, PICKS = false, STACKS = false, ASSERTS = false;
};

// What most lookups share: a table whose entries are all in bounds. Self says where it is.
template <class Self, class Entry>
struct TableLookup : LookupDefaults {
  using Index = Entry;
  static constexpr bool IS_TABLE = true, FILLS = is_signed<Entry>;

  template <class Int>
  static __device__ __forceinline__ Int at(const void* pointer, Int position, Int) {
    return __ldg(Self::table(pointer) + position);
  }
};

// The indices stand in the name expression.
template <int... INDICES>
struct Literal : TableLookup<Literal<INDICES...>, u16> {
  static __device__ __forceinline__ const u16* table(const void*) {
    return literal_table<INDICES...>;
  }
};

// The name expression names an array that is appended to the source, since a long list of template
// arguments compiles in quadratic time. It is a string, which parses twice as fast as a list.
template <const char16_t* TABLE>
struct Named : TableLookup<Named<TABLE>, u16> {
  static __device__ __forceinline__ const u16* table(const void*) { return (const u16*)TABLE; }
};

// A compiled-in table whose entries are signed, or wider than 16 bits.
template <class Entry, class Table>
struct As : TableLookup<As<Entry, Table>, Entry> {
  static __device__ __forceinline__ const Entry* table(const void* pointer) {
    return (const Entry*)Table::table(pointer);
  }
};

// The table is an argument of the launch.
template <class Entry>
struct RunTime : TableLookup<RunTime<Entry>, Entry> {
  static __device__ __forceinline__ const Entry* table(const void* pointer) {
    return (const Entry*)pointer;
  }
};

// The two that follow also depend on a row's number. cuperm/_planning/tables/two_level.py builds
// them.
template <class Entry>
__device__ __forceinline__ i64 section_bytes(i64 length) {
  return ((length + TABLE_PADDING) * sizeof(Entry) + 15) / 16 * 16;
}

// A table for each row.
template <class Entry>
struct Sectioned : RunTime<Entry> {
  static constexpr bool HAS_SECTIONS = true;
};

// One table within the rows, and after it one that picks the row of x, or has -1. STACKS tells
// rows.cu that a tile may have several rows.
template <class Entry, bool STACKS_>
struct Picked : RunTime<Entry> {
  static constexpr bool PICKS = true, STACKS = STACKS_;

  static __device__ __forceinline__ const i64* picks(const void* pointer, i64 length) {
    return (const i64*)((const char*)pointer + section_bytes<Entry>(length));
  }
};

template <class Lookup>
__device__ __forceinline__ auto table_for(const void* pointer, i64 row, i64 length) {
  const i64 skipped =
      Lookup::HAS_SECTIONS ? row * section_bytes<typename Lookup::Index>(length) : 0;
  return Lookup::table((const char*)pointer + skipped);
}

// A long table that is mostly -1, as a bit for each place and the other entries alone.
// cuperm/_planning/tables/sparse.py describes it.
struct Sparse : LookupDefaults {
  static constexpr bool FILLS = true;

  // COUNT places of one group, from `first` on
  template <class Int, int COUNT>
  static __device__ __forceinline__ void consecutive(const void* pointer, Int first, Int length,
                                                     Int (&indices)[COUNT]) {
    const u64 group = __ldg((const u64*)pointer + (first >> 5));
    const u32* entries = (const u32*)((const u64*)pointer + ((length - 1 >> 5) + 1));
    const u32 present = (u32)group >> (first & 31);
    entries += (u32)(group >> 32) + __popc((u32)group) - __popc(present);
#pragma unroll
    for (int k = 0; k < COUNT; ++k)
      indices[k] = present >> k & 1 ? (Int)__ldg(entries + __popc(present & ((1u << k) - 1))) : -1;
  }

  template <class Int>
  static __device__ __forceinline__ Int at(const void* pointer, Int position, Int length) {
    Int index[1];
    consecutive(pointer, position, length, index);
    return index[0];
  }
};

struct IndexBounds {
  i64 step;  // in bytes, from one index to the next
  i64 size;  // of the axis that they name places of
  i64 pad;   // the index that stands for zero
};

// What a take's index gives in place of a position, if it is the pad and if it is out of range
constexpr int PADDED = -1, OUT_OF_RANGE = -2;

// The caller's own indices, which may hold anything. They are neither aligned nor padded as a table
// is. One that is out of range gives -1 where that fills, and otherwise some position. ASSERTS
// tells the kernel to check them, as assertions.cuh describes.
template <class Entry_, bool FILLS_, bool SCATTERS_, bool ASSERTS_>
struct DeviceIndices : LookupDefaults {
  using Entry = Entry_;
  using Arguments = IndexBounds;
  static constexpr bool IS_ON_DEVICE = true, FILLS = FILLS_;
  static constexpr bool SCATTERS = SCATTERS_, ASSERTS = ASSERTS_;

  static __device__ __forceinline__ bool is_pad(Entry entry, const IndexBounds& bounds) {
    return (i64)entry == bounds.pad && (is_signed<Entry> || bounds.pad >= 0);
  }

  // Counted from the front. It is below the size only if the entry is in range.
  static __device__ __forceinline__ u64 unchecked(Entry entry, const IndexBounds& bounds) {
    return is_signed<Entry> && (i64)entry < 0 ? entry + bounds.size : entry;
  }

  // The size fits in an Int.
  template <class Int>
  static __device__ __forceinline__ Int position_of(Entry entry, const IndexBounds& bounds) {
    constexpr int INVALID = ASSERTS ? OUT_OF_RANGE : PADDED;
    if constexpr (sizeof(Int) == 8) {
      const u64 location = unchecked(entry, bounds);
      if (FILLS && is_pad(entry, bounds)) return PADDED;
      return location < (u64)bounds.size ? location : FILLS ? INVALID : 0;
    } else {
      // A third of the instructions: of the low half and its sum with the size, one is in range.
      const u32 low = entry, size = bounds.size;
      const u32 location = is_signed<Entry> ? min(low, low + size) : low;
      if constexpr (!FILLS) return min(location, size - 1);
      const bool is_low = (is_signed<Entry> ? (Entry)(i32)low : (Entry)low) == entry;
      if constexpr (ASSERTS)
        return is_pad(entry, bounds) ? PADDED : location < size && is_low ? location : INVALID;
      return location < size && is_low && !is_pad(entry, bounds) ? location : PADDED;
    }
  }

  static __device__ __forceinline__ Entry entry(const char* row, i64 position,
                                                const IndexBounds& bounds) {
    return __ldg((const Entry*)(row + position * bounds.step));
  }

  template <class Int = i32>
  static __device__ __forceinline__ Int at(const char* row, i64 position,
                                           const IndexBounds& bounds) {
    return position_of<Int>(entry(row, position, bounds), bounds);
  }
};

template <class Entry, bool ASSERTS = false>
using TakeIndices = DeviceIndices<Entry, true, false, ASSERTS>;
template <class Entry, bool ASSERTS = false>
using PermuteIndices = DeviceIndices<Entry, false, false, ASSERTS>;
// The indices name places of y rather than of x.
template <class Entry, bool ASSERTS = false>
using InverseIndices = DeviceIndices<Entry, false, true, ASSERTS>;

// No axis is looked up.
struct NoLookup : LookupDefaults {};

// The indices of one pack, out of `vectors` along their axis. `row` is where given ones start, in
// bytes, or else the row's number.
template <class Lookup, class Int, int VECTOR>
__device__ __forceinline__ void look_up(const void* indices, Int vector, Int vectors,
                                        Int (&sources)[VECTOR], Int row = 0,
                                        const typename Lookup::Arguments& arguments = {}) {
  if constexpr (Lookup::IS_TABLE) {
    const auto entries = Vector<typename Lookup::Index, VECTOR>::load(
        table_for<Lookup>(indices, row, vectors * VECTOR) + vector * VECTOR);
    Int picked = 0;
    if constexpr (Lookup::PICKS) picked = __ldg(Lookup::picks(indices, vectors * VECTOR) + row);
#pragma unroll
    for (int k = 0; k < VECTOR; ++k) {
      const Int entry = entries.word[k];
      sources[k] = Lookup::PICKS && Lookup::FILLS && (entry | picked) < 0 ? -1 : entry + picked;
    }
  } else if constexpr (Lookup::IS_ON_DEVICE) {
#pragma unroll
    for (int k = 0; k < VECTOR; ++k)
      sources[k] =
          Lookup::template at<Int>((const char*)indices + row, vector * VECTOR + k, arguments);
  } else {
    Lookup::consecutive(indices, vector * VECTOR, vectors * VECTOR, sources);
  }
}
