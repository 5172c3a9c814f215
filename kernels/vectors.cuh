// Raw words, and loads and stores of several at once.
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

// The widest word of at most BYTES bytes, which is a power of two.
template <int BYTES>
using WordOf = decltype(zero_word<BYTES>());

// The first of a thread's ITEMS items in a warp-striped arrangement. The others follow WARP apart.
template <int ITEMS>
__device__ __forceinline__ int first_item() {
  return threadIdx.x / WARP * WARP * ITEMS + threadIdx.x % WARP;
}

// `?:` on two elements of an array may select an address, which moves the array out of registers.
__device__ __forceinline__ u32 pick(bool first, u32 a, u32 b) { return first ? a : b; }

template <class Word>
__device__ __forceinline__ Word load_if(bool wanted, const Word* from) {
  return wanted ? __ldg(from) : Word{};
}

// COUNT words that move to and from memory in the widest accesses their size allows.
template <class Word, int COUNT>
struct Vector {
  static constexpr int BYTES = COUNT * sizeof(Word);
  using Access = WordOf<BYTES>;
  static constexpr int ACCESSES = BYTES / sizeof(Access);

  union {
    Word word[COUNT];
    Access access[ACCESSES];
    // Bytes that are never set would move the whole pack from registers to local memory.
    WordOf<(BYTES < 4 ? BYTES : 4)> reg[(BYTES + 3) / 4];
  };

  // For bytes that no thread of this launch writes before this one has read them. STREAMS tells
  // the caches to evict them first.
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

// A pack at any address, as the aligned accesses that cover it and the one after them. Shifting it
// into place is a step of its own, so that other work can fill the wait for the loads.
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
    // A barrel shifter: registers cannot be indexed at run time.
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
