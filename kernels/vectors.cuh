// Integer types, and vectorized loads and stores.
//
// Kernels move raw bits and are not specialized by dtype. Every kernel's first template parameter,
// Word, is the unsigned type of 1 to 16 bytes in which it moves data. A word may hold several of
// the array's elements. A vector is a group of words that one access loads or stores.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using u128 = uint4;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

constexpr int WARP = 32;

template <class Integer>
constexpr bool is_signed = (Integer)-1 < 0;

template <int BYTES>
__device__ auto zero_word() {
  if constexpr (BYTES == 1) return u8{};
  else if constexpr (BYTES == 2) return u16{};
  else if constexpr (BYTES == 4) return u32{};
  else if constexpr (BYTES == 8) return u64{};
  else return u128{};
}

// The widest word that fits in BYTES bytes, which is a power of two.
template <int BYTES>
using WordOf = decltype(zero_word<BYTES>());

// The index of a thread's first item in a warp-striped arrangement with ITEMS items per thread. Its
// other items follow at a stride of WARP.
template <int ITEMS>
__device__ __forceinline__ int first_item() {
  return threadIdx.x / WARP * WARP * ITEMS + threadIdx.x % WARP;
}

// Selects by value. `?:` on two elements of an array may select an address instead, which moves the
// array from registers to local memory.
__device__ __forceinline__ u32 pick(bool first, u32 a, u32 b) { return first ? a : b; }

template <class Word>
__device__ __forceinline__ Word load_if(bool wanted, const Word* from) {
  return wanted ? __ldg(from) : Word{};
}

// COUNT words that are loaded and stored with the widest accesses that their size allows.
template <class Word, int COUNT>
struct Vector {
  static constexpr int BYTES = COUNT * sizeof(Word);
  using Access = WordOf<BYTES>;
  static constexpr int ACCESSES = BYTES / sizeof(Access);

  union {
    Word word[COUNT];
    Access access[ACCESSES];
    // This is no wider than the vector, since bytes that are never written would move the whole
    // union from registers to local memory.
    WordOf<(BYTES < 4 ? BYTES : 4)> reg[(BYTES + 3) / 4];
  };

  // A read-only load: no thread of this launch may write the bytes before this one has read them.
  // STREAMS marks them evict-first in the caches.
  template <bool STREAMS = false>
  static __device__ __forceinline__ Vector load(const void* from) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < ACCESSES; ++i) {
      if constexpr (STREAMS) vector.access[i] = __ldcs((const Access*)from + i);
      else vector.access[i] = __ldg((const Access*)from + i);
    }
    return vector;
  }

  __device__ __forceinline__ void store(void* to) const {
    static_assert(ACCESSES == 1);
    *(Access*)to = access[0];
  }
};

// A vector at any address, loaded as the aligned accesses that cover it plus one more. Shifting the
// bytes into position is a separate step, so that other work can hide the latency of the loads.
template <class Word, int COUNT>
struct UnalignedVector {
  using Aligned = Vector<Word, COUNT>;
  static constexpr int ACCESS = sizeof(typename Aligned::Access), PART_REGS = ACCESS / 4;
  static constexpr int REGISTERS = Aligned::BYTES / 4 + PART_REGS;

  Vector<u32, PART_REGS> parts[REGISTERS / PART_REGS];
  u32 misalignment;

  template <bool STREAMS = false>
  static __device__ __forceinline__ UnalignedVector load(const void* from) {
    UnalignedVector vector;
    vector.misalignment = (u64)from % ACCESS;
#pragma unroll
    for (int i = 0; i < REGISTERS / PART_REGS; ++i) {
      vector.parts[i] = Vector<u32, PART_REGS>::template load<STREAMS>(
          (const char*)from - vector.misalignment + i * ACCESS);
    }
    return vector;
  }

  __device__ __forceinline__ Aligned shifted() const {
    u32 r[REGISTERS];
#pragma unroll
    for (int i = 0; i < REGISTERS; ++i) r[i] = parts[i / PART_REGS].word[i % PART_REGS];
    // This is a barrel shifter, because registers cannot be indexed at run time.
#pragma unroll
    for (int step = PART_REGS / 2; step > 0; --step) {
#pragma unroll
      for (int i = 0; i < REGISTERS; ++i) {
        if (i + step < REGISTERS) r[i] = pick(misalignment & 4 * step, r[i + step], r[i]);
      }
    }
    Aligned vector;
#pragma unroll
    for (int i = 0; i < Aligned::BYTES / 4; ++i) {
      vector.reg[i] = sizeof(Word) < 4 ? __funnelshift_r(r[i], r[i + 1], 8 * misalignment) : r[i];
    }
    return vector;
  }
};
