// Enough of CUDA to compile the kernels for a CPU, where shim.cpp runs them. Every test program
// includes this file, so it includes nothing that is slow to compile.
#include <stddef.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct Dimensions {
  unsigned x, y;
};
extern Dimensions threadIdx, blockIdx, blockDim, gridDim;

template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
T __ldg(const T* from) {
  return *from;
}
template <class T>
T __ldcs(const T* from) {
  return *from;
}
template <class T>
void __stcs(T* to, T value) {
  *to = value;
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned picked = 0;
  for (int k = 0; k < 4; ++k)
    picked |= (((unsigned long long)high << 32 | low) >> (selector >> 4 * k & 7) * 8 & 0xff)
              << 8 * k;
  return picked;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> shift % 32;
}

// Plain operations are atomic here, since a fiber runs alone until it waits.
inline unsigned atomicAdd(unsigned* to, unsigned value) { return (*to += value) - value; }
inline void atomicMax(unsigned* to, unsigned value) { *to = max(*to, value); }
inline unsigned atomicCAS(unsigned* to, unsigned expected, unsigned value) {
  const unsigned before = *to;
  if (before == expected) *to = value;
  return before;
}
inline unsigned atomicOr(unsigned* to, unsigned bits) {
  const unsigned before = *to;
  *to |= bits;
  return before;
}

void __syncthreads();
bool __syncthreads_or(bool vote);

// Waits for the whole warp, and returns every lane's value.
const unsigned* exchange_in_warp(unsigned value);

inline void __syncwarp() { exchange_in_warp(0); }
inline unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned* votes = exchange_in_warp(vote);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= votes[lane] << lane;
  return lanes;
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline unsigned __shfl_up_sync(unsigned, unsigned value, unsigned by) {
  const unsigned lane = threadIdx.x % 32;
  return exchange_in_warp(value)[lane < by ? lane : lane - by];
}

namespace shim {

constexpr int MAX_POINTERS = 12;

struct Arguments {
  char* params;
  size_t params_bytes;
  char* pointers[MAX_POINTERS];
};

using Launcher = void (*)(const Arguments&);
extern const Launcher launchers[];  // defined by the generated program

void require(bool condition, const char* message);

}  // namespace shim

inline void __builtin_assume(bool fact) { shim::require(fact, "an assumption is false"); }

template <class Params, class... Further>
void call(void (*kernel)(const char*, char*, const void*, Params, Further...),
          const shim::Arguments& passed) {
  shim::require(passed.params_bytes == sizeof(Params),
                "the planner and the kernel disagree on the argument's size");
  struct InOrder {  // a braced list is evaluated from left to right, and a call's arguments are not
    InOrder(decltype(kernel) run, char* const* first, Params params, Further... further) {
      run(first[0], first[1], first[2], params, further...);
    }
  };
  char* const* next = passed.pointers + 3;
  InOrder{kernel, passed.pointers, *(Params*)passed.params, (Further)*next++...};
}

template <auto KERNEL>
void launcher(const shim::Arguments& passed) {
  call(KERNEL, passed);
}

#include "ptx.h"
