// Converts a flat index to byte offsets in strided arrays. Extents and strides are run-time values,
// so a new batch size needs no compilation. cuperm/_planning/params.py fills these structs.
//
// In every kernel, x is the input and y the output. z is an optional third array, such as an addend
// or per-row indices. Two template parameters recur:
// Int:  i32 if every count and offset fits in it, which halves a thread's instructions; otherwise
//       i64.
// RANK: The number of axes, after the planner has merged those that it can.
#pragma once
#include "vectors.cuh"

// Divides non-negative integers by `value`, with a multiplication and a shift.
template <class Int>
struct FastDivmod {
  Int value, magic, shift;

  __device__ __forceinline__ Int quotient(Int dividend) const {
    if constexpr (sizeof(Int) == 4) return (__umulhi(dividend, magic) + dividend) >> shift;
    else return (__umul64hi(dividend, magic) + dividend) >> (u32)shift;
  }

  __device__ __forceinline__ Int remainder(Int dividend) const {
    return dividend - quotient(dividend) * value;
  }
};

template <class Int>
struct Axis {
  FastDivmod<Int> extent;
  Int x_stride, y_stride, z_stride;  // in bytes
};

template <class Int>
struct Offsets {
  Int x, y, z;
};

template <class Int, int RANK>
struct Location : Offsets<Int> {
  Int coordinate[RANK];
};

// Returns the coordinates and byte offsets of a flat index. axes[0] varies fastest.
template <class Int, int RANK>
__device__ __forceinline__ Location<Int, RANK> locate(Int index, const Axis<Int> (&axes)[RANK]) {
  Location<Int, RANK> location{};
#pragma unroll
  for (int a = 0; a < RANK; ++a) {
    const Int rest = a + 1 < RANK ? axes[a].extent.quotient(index) : 0;
    location.coordinate[a] = index - rest * axes[a].extent.value;
    location.x += location.coordinate[a] * axes[a].x_stride;
    location.y += location.coordinate[a] * axes[a].y_stride;
    location.z += location.coordinate[a] * axes[a].z_stride;
    index = rest;
  }
  return location;
}

// Gives each thread several rows along one axis, so that they share its index lookups. The rows are
// `spacing` coordinates and `step` bytes from each other, and `extent` is the axis's full extent.
// In the kernel's `axes`, that axis counts only the first row of each thread.
template <class Int>
struct Spread {
  Int spacing, extent;
  Offsets<Int> step;

  __device__ __forceinline__ bool has(Int first, int row) const {
    return row == 0 || row * spacing < extent - first;
  }

  // Returns the offsets of a row from the thread's first. A row past the end repeats the first row,
  // so that there is no branch and all loads are in flight at once.
  __device__ __forceinline__ Offsets<Int> at(Int first, int row) const {
    const Int steps = has(first, row) ? row : 0;
    return {steps * step.x, steps * step.y, steps * step.z};
  }
};

// An array's lowest byte and the end of its highest, as offsets from its first element. A wide load
// may cover bytes that it does not need, but never bytes outside this span.
template <class Int>
struct Span {
  Int begin, end;

  __device__ __forceinline__ bool contains(Int offset, int bytes) const {
    return offset >= begin && offset + bytes <= end;
  }

  // For a 16-byte vector that straddles an end of the span, copies the words that are inside.
  template <class Word>
  __device__ __forceinline__ void copy_part(char* to, const char* array, Int offset) const {
#pragma unroll 1
    for (int k = 0; k < 16; k += sizeof(Word)) {
      if (contains(offset + k, sizeof(Word))) *(Word*)(to + k) = *(const Word*)(array + offset + k);
    }
  }
};

// Loads 16 bytes from any word-aligned offset. Words outside the span become zero, unread.
template <class Word, class Int>
__device__ __forceinline__ auto load_16_bytes(const char* x, Int offset, Span<Int> span) {
  constexpr int WORD = sizeof(Word);
  using Loaded = Vector<Word, 16 / WORD>;
  if constexpr (WORD == 16) {
    return Loaded::load(x + offset);
  } else {
    if (span.contains(offset - 16, 48))
      return UnalignedVector<Word, 16 / WORD>::load(x + offset).shifted();
    Loaded loaded;
#pragma unroll
    for (int k = 0; k < 16; k += WORD) {
      loaded.word[k / WORD] = span.contains(offset + k, WORD) ? *(const Word*)(x + offset + k) : 0;
    }
    return loaded;
  }
}
