// What only a GPU can do. The CPU tests replace this file, so all inline PTX belongs here.
#ifndef CUPERM_PTX
#define CUPERM_PTX

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return (char*)dynamic_shared;
}

// Starts a 16-byte copy from global to shared memory. It bypasses L1, which keeps the indices.
__device__ __forceinline__ void copy_async(char* to, const char* from) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
#else
  *(uint4*)to = *(const uint4*)from;
#endif
}

// Waits for this thread's copies. Other threads see them after the next barrier.
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

#endif
