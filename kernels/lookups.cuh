// Lookups, which tell a kernel where its indices are. Every kernel takes one of these types as its
// second template parameter, Lookup. That is how a permutation becomes a compile-time constant of
// the NVRTC name expression.
//
// Indices apply along one axis. A row is all of that axis at one coordinate of the others, and a
// slice is the contiguous bytes that one index selects.
//
// A plain table is 16-byte aligned. After its last index it starts over for TABLE_PADDING entries,
// or for all of them if there are fewer, so that one wide load can run from one row into the next.
// A table of signed entries has -1 for a fill, where the output is zero. The kernels for long rows
// and for segmented sums also take a Named or RunTime table, but in formats of their own.
#pragma once
#include "vectors.cuh"

constexpr int TABLE_PADDING = 32;

template <int... INDICES>
alignas(16) __device__ const u16 literal_table[2 * sizeof...(INDICES) + TABLE_PADDING] = {
    (u16)INDICES..., (u16)INDICES...};

// A kernel's parameter struct derives from its lookup's Arguments, which are empty for most.
struct LookupDefaults {
  struct Arguments {};
  static constexpr bool IS_TABLE = false, IS_ON_DEVICE = false, FILLS = false, SCATTERS = false;
  static constexpr bool HAS_SECTIONS = false, PICKS = false, STACKS = false, ASSERTS = false;
};

// The base of the lookups whose table was validated, so that all its entries are in bounds.
// `Self::table` returns the table's address.
template <class Self, class Entry>
struct TableLookup : LookupDefaults {
  using Index = Entry;
  static constexpr bool IS_TABLE = true, FILLS = is_signed<Entry>;

  template <class Int>
  static __device__ __forceinline__ Int at(const void* pointer, Int position, Int) {
    return __ldg(Self::table(pointer) + position);
  }
};

// The indices are template arguments, and so appear in the name expression.
template <int... INDICES>
struct Literal : TableLookup<Literal<INDICES...>, u16> {
  static __device__ __forceinline__ const u16* table(const void*) {
    return literal_table<INDICES...>;
  }
};

// The name expression names an array that is appended to the source, since a long list of template
// arguments takes quadratic time to compile. The array is a string literal, which parses twice as
// fast as an initializer list.
template <const char16_t* TABLE>
struct Named : TableLookup<Named<TABLE>, u16> {
  static __device__ __forceinline__ const u16* table(const void*) { return (const u16*)TABLE; }
};

// Reinterprets a compiled-in table whose entries are signed, or wider than 16 bits.
template <class Entry, class Table>
struct As : TableLookup<As<Entry, Table>, Entry> {
  static __device__ __forceinline__ const Entry* table(const void* pointer) {
    return (const Entry*)Table::table(pointer);
  }
};

// The table is passed as the kernel's `indices` pointer.
template <class Entry>
struct RunTime : TableLookup<RunTime<Entry>, Entry> {
  static __device__ __forceinline__ const Entry* table(const void* pointer) {
    return (const Entry*)pointer;
  }
};

// The next two lookups also depend on the row's number. cuperm/_planning/tables/two_level.py builds
// their tables out of sections, each a padded plain table of this many bytes.
template <class Entry>
__device__ __forceinline__ i64 section_bytes(i64 length) {
  return ((length + TABLE_PADDING) * sizeof(Entry) + 15) / 16 * 16;
}

// Each row uses its own section. build_plain.cu builds such a table from device indices.
template <class Entry>
struct Sectioned : RunTime<Entry> {
  static constexpr bool HAS_SECTIONS = true;
};

// One section applies within every row. A second table follows it, which picks the row of x to
// read, or has -1 for a fill. STACKS tells rows.cu that a tile may hold several rows.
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

// A long table that is mostly -1, stored as a bitmap of the other entries plus those entries alone.
// cuperm/_planning/tables/sparse.py describes it.
struct Sparse : LookupDefaults {
  static constexpr bool FILLS = true;

  // Looks up COUNT positions from `first` on, which must lie in one group of 32.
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
  i64 step;  // the stride of the indices, in bytes
  i64 size;  // the extent of the axis that they index
  i64 pad;   // the padding index, which selects zero
};

// What a take's lookup returns instead of a position, for the padding index and for an invalid one.
constexpr int PADDED = -1, OUT_OF_RANGE = -2;

// The caller's own index array, which may hold any values, and is neither aligned nor padded as a
// table is. An index that is out of range gives -1 if FILLS, and otherwise some valid position.
// SCATTERS applies the indices to y. ASSERTS tells the kernel to check them; see assertions.cuh.
template <class Entry_, bool FILLS_, bool SCATTERS_, bool ASSERTS_>
struct DeviceIndices : LookupDefaults {
  using Entry = Entry_;
  using Arguments = IndexBounds;
  static constexpr bool IS_ON_DEVICE = true, FILLS = FILLS_;
  static constexpr bool SCATTERS = SCATTERS_, ASSERTS = ASSERTS_;

  static __device__ __forceinline__ bool is_pad(Entry entry, const IndexBounds& bounds) {
    return (i64)entry == bounds.pad && (is_signed<Entry> || bounds.pad >= 0);
  }

  // Wraps a negative index. The result is below the size only if the entry is in range.
  static __device__ __forceinline__ u64 unchecked(Entry entry, const IndexBounds& bounds) {
    return is_signed<Entry> && (i64)entry < 0 ? entry + bounds.size : entry;
  }

  // Returns the position that an entry selects. The size must fit in an Int.
  template <class Int>
  static __device__ __forceinline__ Int position_of(Entry entry, const IndexBounds& bounds) {
    constexpr int INVALID = ASSERTS ? OUT_OF_RANGE : PADDED;
    if constexpr (sizeof(Int) == 8) {
      const u64 location = unchecked(entry, bounds);
      if (FILLS && is_pad(entry, bounds)) return PADDED;
      return location < (u64)bounds.size ? location : FILLS ? INVALID : 0;
    } else {
      // This takes a third of the instructions. For a valid entry, either its low 32 bits or their
      // sum with the size is in range.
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
// The indices are positions in y rather than in x.
template <class Entry, bool ASSERTS = false>
using InverseIndices = DeviceIndices<Entry, false, true, ASSERTS>;

// There are no indices, as in a copy.
struct NoLookup : LookupDefaults {};

// Looks up the indices of vector number `vector`, out of `vectors` along the indexed axis. `row` is
// the byte offset of the row's device indices, or for a table the row's number.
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
