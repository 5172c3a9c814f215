// What happens to the words between their load and their store. This is the one place where a
// kernel knows a dtype. Addition rounds to nearest and keeps denormals.
#pragma once
#include "ptx.cuh"
#include "words.cuh"

// Each has the Bits that hold one value, and adds them.
template <class Bits_>
struct Integer {
  using Bits = Bits_;
  static __device__ __forceinline__ Bits add(Bits a, Bits b) { return a + b; }
};

struct Float16 {
  using Bits = u16;
  static __device__ __forceinline__ Bits add(Bits a, Bits b) { return add_float16(a, b); }
};

struct Float32 {
  using Bits = u32;
  static __device__ __forceinline__ Bits add(Bits a, Bits b) { return add_float32(a, b); }
};

struct Float64 {
  using Bits = u64;
  static __device__ __forceinline__ Bits add(Bits a, Bits b) { return add_float64(a, b); }
};

struct BFloat16 {
  using Bits = u16;
  static __device__ __forceinline__ Bits add(Bits a, Bits b) {
#if __CUDA_ARCH__ >= 800
    return add_bfloat16(a, b);
#else
    // The top half of a float32. Rounding twice is harmless, as that has over twice the precision.
    const u32 sum = add_float32((u32)a << 16, (u32)b << 16);
    const bool is_nan = (sum & 0x7fffffff) > 0x7f800000;
    return is_nan ? 0x7fff : (sum + 0x7fff + (sum >> 16 & 1)) >> 16;
#endif
  }
};

// Nothing.
struct Store {
  static constexpr bool ADDS = false;
};

// A second array, the kernel's last argument, is added to them.
template <class Number>
struct Plus {
  static constexpr bool ADDS = true;

  template <class Words>
  static __device__ __forceinline__ Words sum(Words a, Words b) {
    using Bits = typename Number::Bits;
    constexpr int NUMBERS = Words::BYTES / sizeof(Bits);
    Pack<Bits, NUMBERS> left, right;
    left.access[0] = a.access[0];
    right.access[0] = b.access[0];
#pragma unroll
    for (int k = 0; k < NUMBERS; ++k) left.word[k] = Number::add(left.word[k], right.word[k]);
    a.access[0] = left.access[0];
    return a;
  }
};
