// Transposition of any extents and alignments, in which every wide access is aligned.
//
// Chosen when rows that are odd or short would leave tiles.cu with narrow accesses. A block takes a
// box over as many axes as make long runs in both arrays, even if both need the same axis. It
// stages each run of x as the aligned 16-byte slots that cover it. Strides in shared memory equal
// x's modulo 16, so a word's place there is a sum: of a term for its run of y, and of one for its
// position in that run. The block tabulates both while its loads are in flight. It then gathers the
// aligned packs of each run of y, and stores the few words at its ends singly.
//
// A sector that two blocks write in halves costs as much as some hundred bytes. So where boxes
// follow each other along a line of y, each also stages the first words of the next, its halo, and
// they meet where a sector ends.
//
// All extents are run-time values, and every box is whole: the last along an axis overlaps the one
// before, and both write the same values there.
#include "axes.cuh"
#include "lookups.cuh"
#include "ptx.cuh"

template <class Int>
struct Start {
  Int from, to;  // in bytes
  Int in_line;   // of a box: the runs of x that lie before it on its lines of y
};

// An axis in pieces of one size, the last of which starts at `last`.
template <class Int>
struct Cut {
  Divisor<Int> pieces;
  Int size, last;
  Start<Int> stride;
};

// Pieces of several axes, the first of which varies fastest.
template <class Int, int RANK, bool OVERLAP>
struct Pieces {
  Int count;
  Cut<Int> cuts[RANK];

  __device__ __forceinline__ Start<Int> operator[](Int index) const {
    Start<Int> sum{};
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const Int rest = a + 1 < RANK ? cuts[a].pieces.quotient(index) : 0;
      Int at = index - rest * cuts[a].pieces.value;
      if (OVERLAP) at = min(at * cuts[a].size, cuts[a].last);
      sum.from += at * cuts[a].stride.from;
      sum.to += at * cuts[a].stride.to;
      sum.in_line += at * cuts[a].stride.in_line;
      index = rest;
    }
    return sum;
  }
};

template <class Int, int BOXES, int READS, int WRITES, int WORDS>
struct BoxesShape {
  Pieces<Int, BOXES, true> boxes;    // from x to y
  Pieces<Int, READS, false> reads;   // a box's runs of x, to shared memory
  Pieces<Int, WRITES, true> writes;  // its runs of y, from there
  Pieces<Int, WORDS, false> words;   // of a run of y
  Int own_words;                     // of those, the ones before the halo
  Int line_reads, read_words;        // a line ends after so many reads, which each give it so many
  Divisor<Int> slots;                // that may cover a run of x
  Int read_bytes, staged_bytes;
  Divisor<Int> spaced;  // runs of y, over SPACING
  Int fold;             // see `swizzled`
  Span<Int> x_span;
  Span<Int> inner;  // of the starts of boxes whose slots all lie in x
};

// Where a warp's words would crowd a few banks, higher bits of a place move its slot within its
// line. This does two 16-bit places at once.
template <bool SWIZZLES>
__device__ __forceinline__ u32 swizzled(u32 places, u32 fold) {
  return SWIZZLES ? places ^ (places >> fold & 0x00700070) : places;
}

// Left to itself, the compiler joins eight bytes by 64-bit shifts.
template <class Word, int COUNT>
__device__ __forceinline__ auto packed(const Word (&words)[COUNT]) {
  Pack<Word, COUNT> pack;
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    if constexpr (sizeof(Word) > 1) pack.word[k] = words[k];
    else if (k % 4 == 0) pack.reg[k / 4] = words[k];
    else
      pack.reg[k / 4] = __byte_perm(pack.reg[k / 4], words[k], 0x3210 + (4 - k % 4 << k % 4 * 4));
  }
  return pack;
}

// STRIP: threads that write one run of y.
template <class Word, class Lookup, class Int, int BOXES, int READS, int WRITES, int WORDS,
          int STRIP, bool SWIZZLES>
__global__ void __launch_bounds__(1024)
    boxes(const char* x, char* y, const void*,
          const __grid_constant__ BoxesShape<Int, BOXES, READS, WRITES, WORDS> shape) {
  constexpr int WORD = sizeof(Word), PACK = WORD == 1 ? 8 : 16 / WORD, ITEMS = 4;
  constexpr int SECTOR = 32 / WORD, SPACING = WORD < 4 ? 4 / WORD : 1;
  const int thread = threadIdx.y * STRIP + threadIdx.x, threads = STRIP * blockDim.y;
  const auto box = shape.boxes[blockIdx.x];
  const int skew = ((u64)x + box.from) % 16;
  const int reads = min(shape.reads.count, shape.line_reads - box.in_line);
  const int words = min(shape.words.count, reads * shape.read_words);
  char* staged = shared_memory();

  const auto each_slot = [&](auto copy) {
    const int slots = reads * shape.slots.value;
#pragma unroll 1
    for (int first = thread; first < slots; first += ITEMS * threads) {
#pragma unroll
      for (int item = 0, i = first; item < ITEMS; ++item, i += threads) {
        const int slot = min(i, slots - 1);
        const auto read = shape.reads[shape.slots.quotient(slot)];
        const int start = skew + read.to, within = 16 * shape.slots.remainder(slot) - (start & 15);
        copy(staged + swizzled<SWIZZLES>(start + within, shape.fold), box.from + read.from + within,
             (i < slots) & (within < shape.read_bytes));
      }
    }
  };
  if (shape.inner.holds(box.from, 0)) {
    each_slot([&](char* to, Int from, bool exists) { copy_async<16, true>(to, x + from, exists); });
  } else {
    each_slot([&](char* to, Int from, bool exists) {
      if (exists && shape.x_span.holds(from, 16)) copy_async<16>(to, x + from);
      else if (exists) shape.x_span.template copy_part<Word>(to, x, from);
    });
  }

  // The terms of a run's words are there PACK times, so that any pack's are aligned in one copy.
  u16* terms = (u16*)(staged + shape.staged_bytes);
  const int apart = ((int)shape.words.count + 15 & -8) - 1;
#pragma unroll 1
  for (int word = thread; word < words; word += threads) {
    const u16 term = shape.words[word].from;
#pragma unroll
    for (int copy = 0; copy < PACK; ++copy) terms[copy * apart + word] = term;
  }
  wait_for_copies();
  __syncthreads();

#pragma unroll 1
  for (int strip = threadIdx.y; strip < SPACING * shape.spaced.value; strip += blockDim.y) {
    // A warp's runs are a bank apart, where x has them side by side.
    const int run = SPACING == 1
                        ? strip
                        : shape.spaced.remainder(strip) * SPACING + shape.spaced.quotient(strip);
    if (run >= shape.writes.count) continue;
    const auto write = shape.writes[run];
    Word* out = (Word*)(y + (box.to + write.to));
    const u32 own_term = skew + write.from, first = (u64)out / WORD;
    const auto next = [&](int word, u32 every) -> int { return word + -(first + word) % every; };
    const auto staged_word = [&](u32 place) { return *(const Word*)(staged + place); };

    // The block writes the words from `begin` to `end`. Those from `head` to `tail` are packs.
    const int begin = box.in_line > 0 ? next(0, SECTOR) : 0, head = next(begin, PACK);
    const int end = min(next(shape.own_words, SECTOR), words), tail = end - (first + end) % PACK;
    const int lead = (first + head) % SECTOR;  // so that each round of stores starts on a sector
#pragma unroll 2
    for (int word = head - lead + threadIdx.x * PACK; word < tail; word += STRIP * PACK) {
      Pack<u16, PACK> own;
      own.access[0] =
          *(const typename Pack<u16, PACK>::Access*)(terms + head % PACK * apart + max(word, head));
      Word gathered[PACK];
#pragma unroll
      for (int k = 0; k < PACK; k += 2) {
        const u32 places = swizzled<SWIZZLES>(own.reg[k / 2] + own_term * 0x10001, shape.fold);
        gathered[k] = staged_word(places & 0xffff), gathered[k + 1] = staged_word(places >> 16);
      }
      store_if(word >= head, (char*)(out + word), packed(gathered).access[0]);
    }
    if (box.in_line > 0 && words == shape.words.count) continue;  // neither end of a line is here
    const auto store_singly = [&](int word, int stop) {
      if (word < stop)
        out[word] = staged_word(swizzled<SWIZZLES>(own_term + terms[word], shape.fold));
    };
    store_singly(begin + threadIdx.x, head);
    store_singly(tail + threadIdx.x, end);
  }
}
