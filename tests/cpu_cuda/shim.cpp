// Runs one launch on a CPU. Each CUDA thread is a fiber, which yields whenever it waits.
//
// It is stricter than a GPU. Shared memory starts out poisoned, and a launch runs its blocks and
// threads in either order. Each resident block gets as far ahead as its waits allow.
#include "shim.h"

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

constexpr int POISON = 0xA5, STACK_BYTES = 32768;

struct Copy {
  char* to;
  int bytes;
  char value[16];
};

struct Fiber {
  ucontext_t context;
  std::function<bool()> is_ready;
  std::vector<Copy> copies;
  size_t barriers, cluster_barriers, exchanges;  // how many of each it has arrived at
  bool done;
};

struct Warp {
  size_t arrivals;
  unsigned values[2][32];  // a lane may be one exchange ahead of the others
};

struct Block {
  Dimensions index;
  std::vector<Fiber> fibers;
  char *stacks, *shared;
  size_t arrivals, ended;
  size_t voted[2];  // the last barrier of each parity at which a thread voted yes
  Warp warps[32];
};

static ucontext_t scheduler;
static Launcher kernel;
static Arguments arguments;
static std::vector<Block> resident;
static Block* block;
static Fiber* running;
static size_t cluster_arrivals, copies_in_flight;
static bool has_swept;  // every resident block has had a turn
static bool yields;     // the sweep over the blocks starts again

void require(bool condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

inline void wait_until(std::function<bool()> condition) {
  if (condition()) return;
  running->is_ready = condition;
  swapcontext(&running->context, &scheduler);
}

inline void run_fiber() {
  kernel(arguments);
  require(running->copies.empty(), "a thread ended with copies in flight");
  running->done = true;
  ++block->ended;
}

inline void start(Block& each, unsigned at, size_t shared_bytes) {
  each.index = {at % gridDim.x, at / gridDim.x};
  each.arrivals = each.ended = each.voted[0] = each.voted[1] = 0;
  for (Warp& warp : each.warps) warp.arrivals = 0;
  memset(each.shared, POISON, shared_bytes);
  char* stack = each.stacks;
  for (Fiber& fiber : each.fibers) {
    fiber.is_ready = nullptr;
    fiber.barriers = fiber.cluster_barriers = fiber.exchanges = fiber.done = 0;
    fiber.context.uc_stack = {stack, 0, STACK_BYTES};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, run_fiber, 0);
    stack += STACK_BYTES;
  }
}

// Runs a block until all its threads wait, and returns whether any ran.
inline bool advance(Block& each, bool backwards) {
  block = &each;
  blockIdx = each.index;
  bool has_run = false;
  for (bool again = true; again; has_run |= again) {
    again = false;
    for (unsigned i = 0; i < each.fibers.size(); ++i) {
      const unsigned t = backwards ? each.fibers.size() - 1 - i : i;
      running = &each.fibers[t];
      if (running->done || (running->is_ready && !running->is_ready())) continue;
      threadIdx = {t % blockDim.x, t / blockDim.x};
      swapcontext(&scheduler, &running->context);
      if (yields) return true;
      again = true;
    }
  }
  return has_run;
}

inline void launch(Dimensions grid, Dimensions block_dim, size_t shared_bytes,
                   unsigned max_resident, bool backwards) {
  const unsigned blocks = grid.x * grid.y, threads = block_dim.x * block_dim.y;
  require(blocks > 0 && threads > 0 && threads <= 1024, "CUDA would refuse this grid or block");
  gridDim = grid;
  blockDim = block_dim;
  resident.resize(min(max_resident, blocks));
  for (Block& each : resident) {
    each.fibers.resize(threads);
    each.stacks = (char*)malloc((size_t)threads * STACK_BYTES);
    each.shared = (char*)malloc(shared_bytes);
    for (Fiber& fiber : each.fibers) getcontext(&fiber.context);
  }
  for (unsigned b = 0; b < blocks; b += max_resident) {
    const unsigned count = min(max_resident, blocks - b),
                   first = backwards ? blocks - b - count : b;
    resident.resize(count);
    for (unsigned i = 0; i < count; ++i) start(resident[i], first + i, shared_bytes);
    cluster_arrivals = has_swept = 0;
    // Every other sweep goes the other way, so that the last block to start gets ahead too.
    for (bool has_run = true, down = backwards; has_run; down = !down, has_swept = true) {
      has_run = false;
      for (unsigned i = 0; i < count; i = std::exchange(yields, false) ? 0 : i + 1) {
        has_run |= advance(resident[down ? count - 1 - i : i], backwards);
      }
    }
    for (Block& each : resident) require(each.ended == threads, "a thread waits forever");
    require(copies_in_flight == 0, "a block ended with copies in flight");
  }
}

}  // namespace shim

void __syncthreads() {
  const size_t everyone = ++shim::running->barriers * shim::block->fibers.size();
  ++shim::block->arrivals;
  shim::wait_until([everyone] { return shim::block->arrivals >= everyone; });
}

bool __syncthreads_or(bool vote) {
  const size_t barrier = shim::running->barriers + 1;
  if (vote) shim::block->voted[barrier % 2] = barrier;
  __syncthreads();
  return shim::block->voted[barrier % 2] == barrier;
}

const unsigned* exchange_in_warp(unsigned value) {
  shim::Warp* warp = &shim::block->warps[threadIdx.x / 32];
  const size_t phase = ++shim::running->exchanges;
  warp->values[phase % 2][threadIdx.x % 32] = value;
  ++warp->arrivals;
  shim::wait_until([warp, phase] { return warp->arrivals >= 32 * phase; });
  return warp->values[phase % 2];
}

char* shared_memory() { return shim::block->shared; }

void start_copy(std::vector<shim::Copy>& copies, char* to, const void* from, int bytes) {
  shim::require(((size_t)to | (size_t)from) % bytes == 0, "an asynchronous copy is misaligned");
  memcpy(copies.emplace_back(shim::Copy{to, bytes}).value, from, bytes);
  memset(to, shim::POISON, bytes);
  ++shim::copies_in_flight;
}

void land(std::vector<shim::Copy>& copies) {
  for (const shim::Copy& copy : copies) memcpy(copy.to, copy.value, copy.bytes);
  shim::copies_in_flight -= copies.size();
  copies.clear();
}

void start_copy(char* to, const void* from, int bytes) {
  start_copy(shim::running->copies, to, from, bytes);
}

void wait_for_copies() { land(shim::running->copies); }

// Holds the block back until the others have their tickets.
unsigned take_ticket(unsigned* counter) {
  const unsigned ticket = (*counter)++;
  shim::wait_until([] { return shim::has_swept; });
  return ticket;
}

// The waiting blocks resume at once, before this block's other threads.
void increment_count(unsigned* counter) {
  ++*counter;
  shim::yields = true;
}

void wait_for_count(const unsigned* counter, unsigned wanted) {
  shim::wait_until([=] { return *counter >= wanted; });
}

void cluster_arrive() {
  ++shim::running->cluster_barriers;
  ++shim::cluster_arrivals;
}

void cluster_wait() {
  const size_t threads = shim::resident.size() * shim::block->fibers.size();
  const size_t everyone = shim::running->cluster_barriers * threads;
  shim::wait_until([=] { return shim::cluster_arrivals >= everyone; });
}

// A phase completes as early as it can, which is when its last write has started. The data still
// arrives as late as it can.
struct Mbarrier::State {
  std::vector<shim::Copy> copies, due;
  long long expected = -1;
  unsigned phase = 0;

  void end_phase_if_complete() {
    if (16 * (long long)copies.size() != expected) return;
    due.insert(due.end(), copies.begin(), copies.end());
    copies.clear();
    expected = -1;
    ++phase;
  }
};

void Mbarrier::init() { state = new State; }

void Mbarrier::expect(unsigned bytes) {
  shim::require(state->expected < 0, "an mbarrier is expected twice in one phase");
  state->expected = bytes;
  state->end_phase_if_complete();
}

// As on the GPU, only the phase's parity is compared.
void Mbarrier::wait(unsigned phase) {
  shim::wait_until([=] { return (state->phase ^ phase) % 2; });
  land(state->due);
}

void Mbarrier::load(char* to, const char* from, unsigned bytes) {
  shim::require(bytes % 16 == 0, "a bulk copy is not whole vectors");
  for (unsigned k = 0; k < bytes; k += 16) start_copy(state->copies, to + k, from + k, 16);
  state->end_phase_if_complete();
}

void Mbarrier::send(unsigned block, char* to, uint4 value) {
  shim::Block& peer = shim::resident.at(block);
  shim::require(peer.ended == 0, "a block has ended before a write to it");
  const auto there = [&](void* here) { return peer.shared + ((char*)here - shared_memory()); };
  State* theirs = ((Mbarrier*)there(this))->state;
  start_copy(theirs->copies, there(to), &value, 16);
  theirs->end_phase_if_complete();
}

// Standard input holds a Request, the spans of the arena that may be accessed, the arena, and the
// kernel's parameter struct. The arena is written to standard output after the launch.
struct Request {
  long long kernel, across, down, width, height, shared_bytes, cluster, waits, backwards;
  long long pointers[shim::MAX_POINTERS];  // offsets in the arena; null ones point into a guard
  long long arena_bytes, params_bytes, spans;
};

struct Span {
  long long begin, end;
};

static char* read_bytes(size_t size) {
  char* bytes = (char*)aligned_alloc(64, (size / 64 + 1) * 64);
  shim::require(fread(bytes, 1, size, stdin) == size, "the request is cut short");
  return bytes;
}

constexpr int WAITING_BLOCKS = 8;  // resident blocks, in a kernel whose blocks wait for others

int main() {
  const Request r = *(Request*)read_bytes(sizeof(Request));
  const Span* spans = (Span*)read_bytes(r.spans * sizeof(Span));
  char* arena = read_bytes(r.arena_bytes);
  shim::kernel = shim::launchers[r.kernel];
  shim::arguments = {read_bytes(r.params_bytes), (size_t)r.params_bytes};
  for (int k = 0; k < shim::MAX_POINTERS; ++k) shim::arguments.pointers[k] = arena + r.pointers[k];
  ASAN_POISON_MEMORY_REGION(arena, r.arena_bytes);
  for (const Span* span = spans; span < spans + r.spans; ++span)
    ASAN_UNPOISON_MEMORY_REGION(arena + span->begin, span->end - span->begin);
  shim::launch({(unsigned)r.across, (unsigned)r.down}, {(unsigned)r.width, (unsigned)r.height},
               r.shared_bytes, r.waits ? WAITING_BLOCKS : r.cluster, r.backwards);
  ASAN_UNPOISON_MEMORY_REGION(arena, r.arena_bytes);
  fwrite(arena, 1, r.arena_bytes, stdout);
}
