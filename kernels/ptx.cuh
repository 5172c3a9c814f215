// Wrappers for GPU-only instructions. The CPU tests replace this file with tests/cpu_cuda/ptx.h, so
// all inline PTX belongs here.
#ifndef CUPERM_PTX
#define CUPERM_PTX

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return (char*)dynamic_shared;
}

// A device-side assertion. It prints the cause and stops the launch, and the context is then lost.
__device__ __forceinline__ void assert_that(bool condition, const char* cause) {
  if (!condition) __assertfail(cause, "cuperm", 0, "check of indices", sizeof(char));
}

// Predicates one instruction on operand 0. An `if` would become a branch, into which the compiler
// moves the address arithmetic, where neighbouring accesses can no longer share it.
#define IF_WANTED "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted "

// Starts a cp.async of 4, 8 or 16 bytes from global to shared memory. The 16-byte form bypasses L1,
// which leaves L1 to the indices. With PREFETCH, that form also brings the aligned 256 bytes around
// the source into L2.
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

// Prefetches a cache line into L2.
__device__ __forceinline__ void prefetch(const char* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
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

// Keeps the compiler from sinking an address computation into the branch that uses the address.
__device__ __forceinline__ void compute_now(const char*& address) {
  asm volatile("" : "+l"(address));
}

// Waits for this thread's asynchronous copies. Other threads see them after the next barrier.
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Returns the mask of this warp's lanes that have the same digit. One ballot per bit is faster than
// match.any, which takes an iteration for each distinct value.
template <int BITS>
__device__ __forceinline__ unsigned match_any(unsigned digit) {
  unsigned peers = ~0u;
#pragma unroll
  for (int bit = 0; bit < BITS; ++bit) {
    // From C++, each bit would take twice the instructions. The test is a shift, since with a mask
    // ptxas sets all predicates at once, and may then fail to allocate them.
    asm volatile(
        "{ .reg .pred is_set; .reg .b32 lanes; shl.b32 lanes, %1, %2; setp.lt.s32 is_set, lanes, 0;"
        "vote.sync.ballot.b32 lanes, is_set, -1; @!is_set not.b32 lanes, lanes;"
        "and.b32 %0, %0, lanes; }"
        : "+r"(peers)
        : "r"(digit), "r"(31 - bit));
  }
  return peers;
}

// Returns the value that another lane passes. The whole warp must call this.
template <class Value>
__device__ __forceinline__ Value shuffle(Value value, int lane) {
  if constexpr (sizeof value == 16) {
    return {shuffle(value.x, lane), shuffle(value.y, lane), shuffle(value.z, lane),
            shuffle(value.w, lane)};
  } else {
    return __shfl_sync(~0u, +value, lane);
  }
}

// Reads a word, in global or shared memory, that other threads may be changing with atomics.
__device__ __forceinline__ unsigned peek(const unsigned* from) {
  unsigned value;
  asm volatile("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

// Counters in global memory, with which one block waits for others.

__device__ __forceinline__ unsigned take_ticket(unsigned* counter) { return atomicAdd(counter, 1); }

// A release. After a barrier, it publishes what the whole block has written.
__device__ __forceinline__ void increment_count(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// Returns the number of threads that arrived earlier, whose writes this one can now read.
__device__ __forceinline__ unsigned arrive(unsigned* counter) {
  unsigned earlier;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(earlier)
               : "l"(counter)
               : "memory");
  return earlier;
}

__device__ __forceinline__ void wait_for_count(const unsigned* counter, unsigned wanted) {
  unsigned count;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  } while (count < wanted);
}

// Thread-block clusters, which need sm_90 or later.

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

#define HAS_PTX_8_6 (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208)

// The first half of a cluster barrier. It releases only the accesses to this block's shared memory,
// so that other blocks may write there. A full release would also wait for every store to y.
__device__ __forceinline__ void cluster_arrive() {
#if HAS_PTX_8_6
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::
          : "memory");
#else
  asm volatile("barrier.cluster.arrive.release;" ::: "memory");
#endif
}

__device__ __forceinline__ void cluster_wait() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// An mbarrier, which counts the bytes that asynchronous writes bring into this block's shared
// memory in each phase.
struct Mbarrier {
  unsigned long long state;

  // Other threads may use the mbarrier after the next cluster barrier.
  __device__ __forceinline__ void init() {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
        "fence.proxy.async.shared::cta;" ::"r"(shared_address(this))
        : "memory");
  }

  // One thread calls this once per phase. The phase also publishes that thread's earlier writes.
  __device__ __forceinline__ void expect(unsigned bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Other blocks' writes complete with a release at cluster scope, so this acquires there too.
  __device__ __forceinline__ void wait(unsigned phase) {
    asm volatile(
        "{ .reg .pred done; again:"
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(phase % 2)
        : "memory");
  }

  // A TMA load from global memory. Both addresses and `bytes` must be multiples of 16.
  __device__ __forceinline__ void load(char* to, const char* from, unsigned bytes) {
#if HAS_PTX_8_6
#define OWN_SPACE "shared::cta"
#else
#define OWN_SPACE "shared::cluster"  // on sm_120, this form is a call into the driver
#endif
    asm volatile(
        "cp.async.bulk." OWN_SPACE
        ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(this))
        : "memory");
  }

  // Stores to another block of the cluster, through distributed shared memory. `to` and this
  // mbarrier must have the same offsets there as here.
  __device__ __forceinline__ void send(unsigned block, char* to, uint4 value) {
    asm volatile(
        "{ .reg .b32 to, counter;"
        "mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 counter, %2, %0;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, "
        "[counter]; }" ::"r"(block),
        "r"(shared_address(to)), "r"(shared_address(this)), "r"(value.x), "r"(value.y),
        "r"(value.z), "r"(value.w)
        : "memory");
  }
};

// Orders earlier reads and writes of shared memory before the next TMA writes. After a barrier,
// that covers the accesses of the whole block.
__device__ __forceinline__ void fence_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Hides a value's origin from the compiler, which must then have it in one register at this point.
// It can neither unpack it ahead of a loop, into more registers than there are, nor compute it
// later.
__device__ __forceinline__ void keep_packed(unsigned& value) { asm volatile("" : "+r"(value)); }

// Reads a word of an array in shared memory, by the 16-bit index in half 0 or 1 of `pair`. dp2a
// unpacks, scales and adds the index in one instruction, where it would otherwise take three.
template <class Word>
__device__ __forceinline__ Word load_indexed(const char* staged, unsigned pair, int half) {
  const unsigned scales = sizeof(Word) << 8 * half, start = __cvta_generic_to_shared(staged);
  return *(const Word*)__cvta_shared_to_generic(__dp2a_lo(pair, scales, start));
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

__device__ __forceinline__ unsigned widen_float16(unsigned short value) {
  unsigned wide;
  asm("cvt.f32.f16 %0, %1;" : "=r"(wide) : "h"(value));
  return wide;
}

__device__ __forceinline__ unsigned short round_to_float16(unsigned wide) {
  unsigned short value;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(value) : "r"(wide));
  return value;
}

// This needs sm_80 or later.
__device__ __forceinline__ unsigned short round_to_bfloat16(unsigned wide) {
  unsigned short value;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(value) : "r"(wide));
  return value;
}

// This needs sm_80 or later. There is no bfloat16 add before sm_90, so it computes a * 1 + b.
__device__ __forceinline__ unsigned short add_bfloat16(unsigned short a, unsigned short b) {
  asm("fma.rn.bf16 %0, %0, %1, %2;" : "+h"(a) : "h"((unsigned short)0x3f80), "h"(b));
  return a;
}

__device__ __forceinline__ unsigned long long add_float64(unsigned long long a,
                                                          unsigned long long b) {
  asm("add.rn.f64 %0, %0, %1;" : "+l"(a) : "l"(b));
  return a;
}

// The rest take the bits of a float32 or a float64. With an explicit rounding mode, the compiler
// never fuses a product with a later sum.

template <class Bits>
__device__ __forceinline__ Bits multiply_floats(Bits a, Bits b) {
  if constexpr (sizeof a == 4) asm("mul.rn.f32 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.rn.f64 %0, %0, %1;" : "+l"(a) : "l"(b));
  return a;
}

template <class Bits>
__device__ __forceinline__ Bits multiply_add_floats(Bits a, Bits b, Bits sum) {
  if constexpr (sizeof a == 4) asm("fma.rn.f32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  else asm("fma.rn.f64 %0, %1, %2, %0;" : "+l"(sum) : "l"(a), "l"(b));
  return sum;
}

template <class Bits>
__device__ __forceinline__ Bits divide_float(Bits a, unsigned count) {
  if constexpr (sizeof a == 4)
    asm("{ .reg .f32 n; cvt.rn.f32.u32 n, %1; div.rn.f32 %0, %0, n; }" : "+r"(a) : "r"(count));
  else asm("{ .reg .f64 n; cvt.rn.f64.u32 n, %1; div.rn.f64 %0, %0, n; }" : "+l"(a) : "r"(count));
  return a;
}

__device__ __forceinline__ unsigned long long widen_float32(unsigned value) {
  unsigned long long wide;
  asm("cvt.f64.f32 %0, %1;" : "=l"(wide) : "r"(value));
  return wide;
}

__device__ __forceinline__ unsigned round_to_float32(unsigned long long wide) {
  unsigned value;
  asm("cvt.rn.f32.f64 %0, %1;" : "=r"(value) : "l"(wide));
  return value;
}

#endif
