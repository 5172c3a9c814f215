// What happens to the words between their load and their store. This is the one place where a
// kernel knows a dtype. Addition rounds to nearest and keeps denormals.
#pragma once
#include "ptx.cuh"
#include "vectors.cuh"

// Each has the Bits that hold one value, and adds two. A longer sum is kept in a Total: `widen`
// makes one, `sum` adds two, and `round` gives the Bits again.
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

// The top half of a float32.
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
    return round(sum(widen(a), widen(b)));  // twice is harmless, at over twice the precision
#endif
  }
};

// Nothing.
struct Identity {
  static constexpr bool ADDS = false;
};

// A second array, the kernel's last argument, is added to them.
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
