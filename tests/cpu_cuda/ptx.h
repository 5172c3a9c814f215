// Stands in for kernels/ptx.cuh. An asynchronous write poisons its destination at once, and its
// data arrives only when a thread waits for it.
#define CUPERM_PTX

char* shared_memory();
void start_copy(char* to, const void* from, int bytes);
void wait_for_copies();

template <int BYTES, bool PREFETCH = false>
void copy_async(char* to, const char* from, bool wanted = true) {
  if (wanted) start_copy(to, from, BYTES);
}

template <class Access>
void store_if(bool wanted, char* to, Access value) {
  if (wanted) *(Access*)to = value;
}

inline void assert_that(bool contains, const char* cause) { shim::require(contains, cause); }
inline void prefetch(const char* from) { (void)*(volatile const char*)from; }
inline void compute_now(const char*&) {}
inline void keep_packed(unsigned&) {}
inline void fence_tma() {}

template <class Word>
Word load_indexed(const char* staged, unsigned pair, int half) {
  return ((const Word*)staged)[pair >> 16 * half & 0xffff];
}

template <int BITS>
unsigned match_any(unsigned digit) {
  const unsigned* digits = exchange_in_warp(digit);
  unsigned peers = 0;
  for (int lane = 0; lane < 32; ++lane) peers |= unsigned{digits[lane] == digit} << lane;
  return peers;
}

template <class Value>
Value shuffle(Value value, int lane) {
  unsigned parts[4] = {};
  __builtin_memcpy(parts, &value, sizeof value);
  for (int k = 0; 4 * k < sizeof value; ++k) parts[k] = exchange_in_warp(parts[k])[lane & 31];
  __builtin_memcpy(&value, parts, sizeof value);
  return value;
}

inline unsigned peek(const unsigned* from) { return *from; }
inline unsigned arrive(unsigned* counter) { return (*counter)++; }
unsigned take_ticket(unsigned* counter);
void increment_count(unsigned* counter);
void wait_for_count(const unsigned* counter, unsigned wanted);
void cluster_arrive();
void cluster_wait();

struct Mbarrier {
  struct State;
  State* state;  // poisoned until `init` is called

  void init();
  void expect(unsigned bytes);
  void wait(unsigned phase);
  void load(char* to, const char* from, unsigned bytes);
  void send(unsigned block, char* to, uint4 value);
};

template <class Float, class Bits>
Bits add_as(Bits a, Bits b) {
  return __builtin_bit_cast(Bits,
                            (Float)(__builtin_bit_cast(Float, a) + __builtin_bit_cast(Float, b)));
}
constexpr auto add_float16 = add_as<_Float16, unsigned short>;
constexpr auto add_float32 = add_as<float, unsigned>;
constexpr auto add_float64 = add_as<double, unsigned long long>;

inline unsigned widen_float16(unsigned short value) {
  return __builtin_bit_cast(unsigned, (float)__builtin_bit_cast(_Float16, value));
}

inline unsigned short round_to_float16(unsigned wide) {
  return __builtin_bit_cast(unsigned short, (_Float16)__builtin_bit_cast(float, wide));
}

inline float as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline double as_float(unsigned long long bits) { return __builtin_bit_cast(double, bits); }
inline unsigned bits_of(float value) { return __builtin_bit_cast(unsigned, value); }
inline auto bits_of(double value) { return __builtin_bit_cast(unsigned long long, value); }

constexpr auto multiply_floats = [](auto a, auto b) { return bits_of(as_float(a) * as_float(b)); };
constexpr auto divide_float = [](auto a, unsigned count) { return bits_of(as_float(a) / count); };
constexpr auto widen_float32 = [](auto value) { return bits_of((double)as_float(value)); };
constexpr auto round_to_float32 = [](auto wide) { return bits_of((float)as_float(wide)); };

template <class Bits>
Bits multiply_add_floats(Bits a, Bits b, Bits sum) {
  if constexpr (sizeof a == 4)
    return bits_of(__builtin_fmaf(as_float(a), as_float(b), as_float(sum)));
  else return bits_of(__builtin_fma(as_float(a), as_float(b), as_float(sum)));
}
