// Stands in for kernels/ptx.cuh. An asynchronous write poisons its destination at once, and lands
// only when a thread waits for it.
#define CUPERM_PTX

inline char* shared_memory() { return shim::block->shared; }

inline void start_copy(std::vector<shim::Copy>& copies, char* to, const void* from, int bytes) {
  shim::require(((size_t)to | (size_t)from) % bytes == 0, "an asynchronous copy is misaligned");
  memcpy(copies.emplace_back(shim::Copy{to, bytes}).value, from, bytes);
  memset(to, shim::POISON, bytes);
  ++shim::copies_in_flight;
}

inline void land(std::vector<shim::Copy>& copies) {
  for (const shim::Copy& copy : copies) memcpy(copy.to, copy.value, copy.bytes);
  shim::copies_in_flight -= copies.size();
  copies.clear();
}

template <int BYTES, bool PREFETCH = false>
void copy_async(char* to, const char* from, bool wanted = true) {
  if (wanted) start_copy(shim::running->copies, to, from, BYTES);
}

inline void wait_for_copies() { land(shim::running->copies); }

template <class Access>
void store_if(bool wanted, char* to, Access value) {
  if (wanted) *(Access*)to = value;
}

inline void compute_now(const char*&) {}
inline void keep_packed(unsigned&) {}
inline void fence_copy_engine() {}

// Holds the block back until the others have their tickets.
inline unsigned take_ticket(unsigned* counter) {
  const unsigned ticket = (*counter)++;
  shim::wait_until([] { return shim::has_swept; });
  return ticket;
}

// The waiting blocks go on at once, before this block's other threads.
inline void count_up(unsigned* counter) {
  ++*counter;
  shim::gives_way = true;
}

inline void wait_for_count(const unsigned* counter, unsigned wanted) {
  shim::wait_until([=] { return *counter >= wanted; });
}

inline void cluster_arrive() {
  ++shim::running->cluster_barriers;
  ++shim::cluster_arrivals;
}

inline void cluster_wait() {
  const size_t threads = shim::together.size() * shim::block->fibers.size();
  const size_t everyone = shim::running->cluster_barriers * threads;
  shim::wait_until([=] { return shim::cluster_arrivals >= everyone; });
}

struct Delivery {
  struct State {
    std::vector<shim::Copy> copies;
    long long expected = -1;
    unsigned round = 0;
  };
  State* state;  // poison until it is opened

  void open() { state = new State; }

  void expect(unsigned bytes) {
    shim::require(state->expected < 0, "a delivery is expected twice in one round");
    state->expected = bytes;
  }

  // As on the GPU, only the round's parity is compared.
  void wait(unsigned round) {
    const auto is_due = [this] { return 16 * (long long)state->copies.size() == state->expected; };
    const auto is_over = [=] { return (state->round ^ round) % 2; };
    shim::wait_until([=] { return is_over() || is_due(); });
    if (is_over()) return;
    land(state->copies);
    state->expected = -1;
    ++state->round;
  }

  void load(char* to, const char* from, unsigned bytes) {
    shim::require(bytes % 16 == 0, "a bulk copy is not whole slots");
    for (unsigned k = 0; k < bytes; k += 16) start_copy(state->copies, to + k, from + k, 16);
  }

  void send(unsigned block, char* to, uint4 value) {
    shim::Block& peer = shim::together.at(block);
    shim::require(peer.ended == 0, "a block has ended before a write to it");
    const auto there = [&](void* here) { return peer.shared + ((char*)here - shared_memory()); };
    start_copy(((Delivery*)there(this))->state->copies, there(to), &value, 16);
  }
};

template <class Float, class Bits>
Bits add_as(Bits a, Bits b) {
  return __builtin_bit_cast(Bits,
                            (Float)(__builtin_bit_cast(Float, a) + __builtin_bit_cast(Float, b)));
}
constexpr auto add_float16 = add_as<_Float16, unsigned short>;
constexpr auto add_float32 = add_as<float, unsigned>;
constexpr auto add_float64 = add_as<double, unsigned long long>;
