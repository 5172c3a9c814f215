// Epilogues, which transform words between their load and their store, and the number types that
// they and the segmented sums use. Only here and in reductions.cuh does a kernel know a dtype.
// Addition rounds to nearest and preserves denormals.
#pragma once
#include "ptx.cuh"
#include "vectors.cuh"

// A number type has `Bits`, which hold one value, and `add`, which adds two values. Longer sums
// accumulate in a `Total`: `widen` converts a value to one, `sum` adds two, and `round` converts
// back. This one accumulates in the precision of its values.
template <class Bits_, Bits_ (*ADD)(Bits_, Bits_)>
struct SamePrecision {
  using Bits = Bits_;
  using Total = Bits;
  static __device__ __forceinline__ Bits add(Bits a, Bits b) { return ADD(a, b); }
  static __device__ __forceinline__ Total widen(Bits value) { return value; }
  static __device__ __forceinline__ Total sum(Total a, Total b) { return ADD(a, b); }
  static __device__ __forceinline__ Bits round(Total total) { return total; }
};

template <class Bits>
__device__ __forceinline__ Bits add_wrapping(Bits a, Bits b) {
  return a + b;
}

template <class Bits>
using Integer = SamePrecision<Bits, add_wrapping<Bits>>;
using Float32 = SamePrecision<u32, add_float32>;
using Float64 = SamePrecision<u64, add_float64>;

struct Float16 : Float32 {
  using Bits = u16;
  static __device__ __forceinline__ Bits add(Bits a, Bits b) { return add_float16(a, b); }
  static __device__ __forceinline__ Total widen(Bits value) { return widen_float16(value); }
  static __device__ __forceinline__ Bits round(Total total) { return round_to_float16(total); }
};

// A bfloat16 is the top half of a float32.
struct BFloat16 : Float32 {
  using Bits = u16;
  static __device__ __forceinline__ Total widen(Bits value) { return (u32)value << 16; }

  static __device__ __forceinline__ Bits round(Total total) {
#if __CUDA_ARCH__ >= 800
    return round_to_bfloat16(total);
#else
    const bool is_nan = (total & 0x7fffffff) > 0x7f800000;
    return is_nan ? 0x7fff : (total + 0x7fff + (total >> 16 & 1)) >> 16;
#endif
  }

  static __device__ __forceinline__ Bits add(Bits a, Bits b) {
#if __CUDA_ARCH__ >= 800
    return add_bfloat16(a, b);
#else
    // Double rounding is harmless here, since float32 has over twice the precision.
    return round(sum(widen(a), widen(b)));
#endif
  }
};

// The epilogue that leaves the words as they are.
struct Identity {
  static constexpr bool ADDS = false;
};

// The epilogue that adds a second array, which is the kernel's last argument.
template <class Number>
struct Add {
  static constexpr bool ADDS = true;

  template <class Words>
  static __device__ __forceinline__ Words sum(Words a, Words b) {
    using Bits = typename Number::Bits;
    constexpr int NUMBERS = Words::BYTES / sizeof(Bits);
    Vector<Bits, NUMBERS> left, right;
    left.access[0] = a.access[0];
    right.access[0] = b.access[0];
#pragma unroll
    for (int k = 0; k < NUMBERS; ++k) left.word[k] = Number::add(left.word[k], right.word[k]);
    a.access[0] = left.access[0];
    return a;
  }
};
