// Enough of CUDA to run the kernels on a CPU: one fiber for each thread, switching at barriers.
//
// It is harsher than a GPU. An asynchronous copy poisons its destination at once and lands only at
// its wait; shared memory starts as poison; and a launch runs blocks and threads in either order.
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define CUPERM_PTX  // stands in for kernels/ptx.cuh

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct Dimensions {
  unsigned x, y;
};
static Dimensions threadIdx, blockIdx, blockDim, gridDim;

template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T __ldg(const T* from) {
  return *from;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> shift % 32;
}

namespace shim {

constexpr int POISON = 0xA5, STACK_BYTES = 32768;

struct Copy {
  char* to;
  int bytes;
  char value[16];
};
struct Fiber {
  ucontext_t context;
  std::vector<Copy> copies;
  bool done;
};

static ucontext_t scheduler;
static Fiber* running;
static char* shared;
static std::function<void()> kernel;

inline void require(bool condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

inline void run_fiber() {
  kernel();
  require(running->copies.empty(), "a thread ended with copies in flight");
  running->done = true;
}

inline void launch(Dimensions grid, Dimensions block, size_t shared_bytes, bool backwards) {
  const unsigned blocks = grid.x * grid.y, threads = block.x * block.y;
  require(blocks > 0 && threads > 0 && threads <= 1024, "CUDA would refuse this grid or block");
  gridDim = grid;
  blockDim = block;
  std::vector<Fiber> fibers(threads);
  char* stacks = (char*)malloc((size_t)threads * STACK_BYTES);
  shared = (char*)malloc(shared_bytes);
  for (Fiber& fiber : fibers) getcontext(&fiber.context);
  for (unsigned b = 0; b < blocks; ++b) {
    const unsigned at = backwards ? blocks - 1 - b : b;
    blockIdx = {at % grid.x, at / grid.x};
    memset(shared, POISON, shared_bytes);
    for (unsigned t = 0; t < threads; ++t) {
      fibers[t].done = false;
      fibers[t].context.uc_stack = {stacks + (size_t)t * STACK_BYTES, 0, STACK_BYTES};
      fibers[t].context.uc_link = &scheduler;
      makecontext(&fibers[t].context, run_fiber, 0);
    }
    for (unsigned done = 0; done < threads;) {
      for (unsigned i = 0; i < threads; ++i) {
        const unsigned t = backwards ? threads - 1 - i : i;
        threadIdx = {t % block.x, t / block.x};
        running = &fibers[t];
        swapcontext(&scheduler, &running->context);
        done += running->done;
      }
      require(done == 0 || done == threads, "only some threads of a block reached a barrier");
    }
  }
}

}  // namespace shim

inline void __syncthreads() { swapcontext(&shim::running->context, &shim::scheduler); }
inline void __builtin_assume(bool fact) { shim::require(fact, "an assumption is false"); }
inline char* shared_memory() { return shim::shared; }

template <int BYTES, bool PREFETCH = false>
void copy_async(char* to, const char* from, bool wanted = true) {
  if (!wanted) return;
  shim::require(((size_t)to | (size_t)from) % BYTES == 0, "an asynchronous copy is misaligned");
  memcpy(shim::running->copies.emplace_back(shim::Copy{to, BYTES}).value, from, BYTES);
  memset(to, shim::POISON, BYTES);
}

template <class Access>
void store_if(bool wanted, char* to, Access value) {
  if (wanted) *(Access*)to = value;
}

inline void compute_now(const char*&) {}

inline void wait_for_copies() {
  for (const shim::Copy& copy : shim::running->copies) memcpy(copy.to, copy.value, copy.bytes);
  shim::running->copies.clear();
}

template <class Float, class Bits>
Bits add_as(Bits a, Bits b) {
  return __builtin_bit_cast(Bits,
                            (Float)(__builtin_bit_cast(Float, a) + __builtin_bit_cast(Float, b)));
}
constexpr auto add_float16 = add_as<_Float16, unsigned short>;
constexpr auto add_float32 = add_as<float, unsigned>;
constexpr auto add_float64 = add_as<double, unsigned long long>;
