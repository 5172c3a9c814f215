// Enough of CUDA to run the kernels on a CPU: one fiber for each thread, switching where it waits.
//
// It is harsher than a GPU. Shared memory starts as poison; a launch runs blocks and threads in
// either order; and of the blocks that run together, each gets as far ahead as its waits let it.
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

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
static Dimensions threadIdx, blockIdx, blockDim, gridDim;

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
  std::function<bool()> may_go_on;
  std::vector<Copy> copies;
  size_t barriers, cluster_barriers;  // that it has arrived at
  bool done;
};

struct Block {
  Dimensions index;
  std::vector<Fiber> fibers;
  char *stacks, *shared;
  size_t arrivals, ended;
};

static ucontext_t scheduler;
static std::function<void()> kernel;
static std::vector<Block> together;
static Block* block;
static Fiber* running;
static size_t cluster_arrivals, copies_in_flight;
static bool has_swept;  // once through the blocks that run together
static bool gives_way;  // the sweep starts again

inline void require(bool condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

inline void wait_until(std::function<bool()> condition) {
  if (condition()) return;
  running->may_go_on = condition;
  swapcontext(&running->context, &scheduler);
}

inline void run_fiber() {
  kernel();
  require(running->copies.empty(), "a thread ended with copies in flight");
  running->done = true;
  ++block->ended;
}

inline void start(Block& each, unsigned at, size_t shared_bytes) {
  each.index = {at % gridDim.x, at / gridDim.x};
  each.arrivals = each.ended = 0;
  memset(each.shared, POISON, shared_bytes);
  char* stack = each.stacks;
  for (Fiber& fiber : each.fibers) {
    fiber.may_go_on = nullptr;
    fiber.barriers = fiber.cluster_barriers = fiber.done = 0;
    fiber.context.uc_stack = {stack, 0, STACK_BYTES};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, run_fiber, 0);
    stack += STACK_BYTES;
  }
}

// Runs a block until all its threads wait, and says whether any ran.
inline bool advance(Block& each, bool backwards) {
  block = &each;
  blockIdx = each.index;
  bool has_run = false;
  for (bool again = true; again; has_run |= again) {
    again = false;
    for (unsigned i = 0; i < each.fibers.size(); ++i) {
      const unsigned t = backwards ? each.fibers.size() - 1 - i : i;
      running = &each.fibers[t];
      if (running->done || (running->may_go_on && !running->may_go_on())) continue;
      threadIdx = {t % blockDim.x, t / blockDim.x};
      swapcontext(&scheduler, &running->context);
      if (gives_way) return true;
      again = true;
    }
  }
  return has_run;
}

inline void launch(Dimensions grid, Dimensions shape, size_t shared_bytes, unsigned at_once,
                   bool backwards) {
  const unsigned blocks = grid.x * grid.y, threads = shape.x * shape.y;
  require(blocks > 0 && threads > 0 && threads <= 1024, "CUDA would refuse this grid or block");
  gridDim = grid;
  blockDim = shape;
  together.resize(min(at_once, blocks));
  for (Block& each : together) {
    each.fibers.resize(threads);
    each.stacks = (char*)malloc((size_t)threads * STACK_BYTES);
    each.shared = (char*)malloc(shared_bytes);
    for (Fiber& fiber : each.fibers) getcontext(&fiber.context);
  }
  for (unsigned b = 0; b < blocks; b += at_once) {
    const unsigned count = min(at_once, blocks - b), first = backwards ? blocks - b - count : b;
    together.resize(count);
    for (unsigned i = 0; i < count; ++i) start(together[i], first + i, shared_bytes);
    cluster_arrivals = has_swept = 0;
    // Every other sweep goes the other way, so that the last block to start gets ahead too.
    for (bool has_run = true, down = backwards; has_run; down = !down, has_swept = true) {
      has_run = false;
      for (unsigned i = 0; i < count; i = std::exchange(gives_way, false) ? 0 : i + 1) {
        has_run |= advance(together[down ? count - 1 - i : i], backwards);
      }
    }
    for (Block& each : together) require(each.ended == threads, "a thread waits forever");
    require(copies_in_flight == 0, "a block ended with copies in flight");
  }
}

}  // namespace shim

inline void __syncthreads() {
  const size_t everyone = ++shim::running->barriers * shim::block->fibers.size();
  ++shim::block->arrivals;
  shim::wait_until([everyone] { return shim::block->arrivals >= everyone; });
}

inline void __builtin_assume(bool fact) { shim::require(fact, "an assumption is false"); }
