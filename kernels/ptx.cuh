// What only a GPU can do. The CPU tests replace this file, so all inline PTX belongs here.
#ifndef CUPERM_PTX
#define CUPERM_PTX

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return (char*)dynamic_shared;
}

// Predicates one instruction on operand 0. An `if` would become a branch, into which the compiler
// moves the address arithmetic, where neighbouring accesses can no longer share it.
#define IF_WANTED "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted "

// Starts a copy of 4, 8 or 16 bytes from global to shared memory. The widest bypasses L1, which so
// keeps the indices, and with PREFETCH it brings the whole aligned 256 bytes around it into L2.
template <int BYTES, bool PREFETCH = false>
__device__ __forceinline__ void copy_async(char* to, const char* from, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(to);
#define COPY(kind)                                                                           \
  asm volatile(IF_WANTED "cp.async." kind " [%1], [%2], %3; }" ::"r"(+wanted), "r"(address), \
               "l"(from), "n"(BYTES)                                                         \
               : "memory")
  if constexpr (BYTES < 16) COPY("ca.shared.global");
  else if constexpr (PREFETCH) COPY("cg.shared.global.L2::256B");
  else COPY("cg.shared.global");
#undef COPY
#else
  struct alignas(BYTES) Words {
    unsigned word[BYTES / 4];
  };
  if (wanted) *(Words*)to = *(const Words*)from;
#endif
}

template <class Access>
__device__ __forceinline__ void store_if(bool wanted, char* to, Access value) {
#define STORE(instruction, ...) \
  asm volatile(IF_WANTED "st.global." instruction "; }" ::"r"(+wanted), "l"(to), __VA_ARGS__)
  if constexpr (sizeof value == 1) STORE("u8 [%1], %2", "r"(+value));
  else if constexpr (sizeof value == 2) STORE("u16 [%1], %2", "h"(value));
  else if constexpr (sizeof value == 4) STORE("u32 [%1], %2", "r"(value));
  else if constexpr (sizeof value == 8) STORE("u64 [%1], %2", "l"(value));
  else
    STORE("v4.u32 [%1], {%2, %3, %4, %5}", "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
#undef STORE
}

// Keeps the compiler from moving the work behind an address into the branch that uses it.
__device__ __forceinline__ void compute_now(const char*& address) {
  asm volatile("" : "+l"(address));
}

// Waits for this thread's copies. Other threads see them after the next barrier.
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// CuPy compiles with -ftz=true, under which a plain `+` flushes float32 denormals to zero.
__device__ __forceinline__ unsigned add_float32(unsigned a, unsigned b) {
  asm("add.rn.f32 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ __forceinline__ unsigned short add_float16(unsigned short a, unsigned short b) {
  asm("add.rn.f16 %0, %0, %1;" : "+h"(a) : "h"(b));
  return a;
}

// From sm_80 on. Before sm_90 there is no add, so this is a * 1 + b.
__device__ __forceinline__ unsigned short add_bfloat16(unsigned short a, unsigned short b) {
  asm("fma.rn.bf16 %0, %0, %1, %2;" : "+h"(a) : "h"((unsigned short)0x3f80), "h"(b));
  return a;
}

__device__ __forceinline__ unsigned long long add_float64(unsigned long long a,
                                                          unsigned long long b) {
  asm("add.rn.f64 %0, %0, %1;" : "+l"(a) : "l"(b));
  return a;
}

#endif
