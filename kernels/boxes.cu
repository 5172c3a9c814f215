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
struct PieceOffset {
  Int from, to;  // in bytes
  Int in_line;   // of a box: the runs of x that lie before it on its lines of y
};

// An axis in pieces of one size, the last of which starts at `last`.
template <class Int>
struct Cut {
  FastDivmod<Int> pieces;
  Int size, last;
  PieceOffset<Int> stride;
};

// Pieces of several axes, the first of which varies fastest.
template <class Int, int RANK, bool OVERLAP>
struct Pieces {
  Int count;
  Cut<Int> cuts[RANK];

  __device__ __forceinline__ PieceOffset<Int> operator[](Int index) const {
    PieceOffset<Int> sum{};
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
struct BoxesParams {
  Pieces<Int, BOXES, true> boxes;    // from x to y
  Pieces<Int, READS, false> reads;   // a box's runs of x, to shared memory
  Pieces<Int, WRITES, true> writes;  // its runs of y, from there
  Pieces<Int, WORDS, false> words;   // of a run of y
  Int own_words;                     // of those, the ones before the halo
  Int line_reads, read_words;        // a line ends after so many reads, which each give it so many
  FastDivmod<Int> vectors;           // that may cover a run of x
  Int read_bytes, staged_bytes;
  FastDivmod<Int> spaced;  // runs of y, over SPACING
  Int swizzle;             // see `swizzled`
  Span<Int> x_span;
  Span<Int> interior;  // of the starts of boxes whose slots all lie in x
};

// Where a warp's words would crowd a few banks, higher bits of a place move its slot within its
// line. This does two 16-bit places at once.
template <bool SWIZZLES>
__device__ __forceinline__ u32 swizzled(u32 pair, u32 swizzle) {
  return SWIZZLES ? pair ^ (pair >> swizzle & 0x00700070) : pair;
}

// Left to itself, the compiler joins eight bytes by 64-bit shifts.
template <class Word, int COUNT>
__device__ __forceinline__ auto packed(const Word (&words)[COUNT]) {
  Vector<Word, COUNT> vector;
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    if constexpr (sizeof(Word) > 1) vector.word[k] = words[k];
    else if (k % 4 == 0) vector.reg[k / 4] = words[k];
    else
      vector.reg[k / 4] =
          __byte_perm(vector.reg[k / 4], words[k], 0x3210 + (4 - k % 4 << k % 4 * 4));
  }
  return vector;
}

// STRIP: threads that write one run of y.
template <class Word, class Lookup, class Int, int BOXES, int READS, int WRITES, int WORDS,
          int STRIP, bool SWIZZLES>
__global__ void __launch_bounds__(1024)
    boxes(const char* x, char* y, const void*,
          const __grid_constant__ BoxesParams<Int, BOXES, READS, WRITES, WORDS> params) {
  constexpr int WORD = sizeof(Word), VECTOR = WORD == 1 ? 8 : 16 / WORD, ITEMS = 4;
  constexpr int SECTOR = 32 / WORD, SPACING = WORD < 4 ? 4 / WORD : 1;
  const int thread = threadIdx.y * STRIP + threadIdx.x, threads = STRIP * blockDim.y;
  const auto box = params.boxes[blockIdx.x];
  const int misalignment = ((u64)x + box.from) % 16;
  const int reads = min(params.reads.count, params.line_reads - box.in_line);
  const int words = min(params.words.count, reads * params.read_words);
  char* staged = shared_memory();

  const auto each_vector = [&](auto copy) {
    const int vectors = reads * params.vectors.value;
#pragma unroll 1
    for (int first = thread; first < vectors; first += ITEMS * threads) {
#pragma unroll
      for (int item = 0, i = first; item < ITEMS; ++item, i += threads) {
        const int number = min(i, vectors - 1);
        const auto read = params.reads[params.vectors.quotient(number)];
        const int start = misalignment + read.to,
                  within = 16 * params.vectors.remainder(number) - (start & 15);
        copy(staged + swizzled<SWIZZLES>(start + within, params.swizzle),
             box.from + read.from + within, (i < vectors) & (within < params.read_bytes));
      }
    }
  };
  if (params.interior.contains(box.from, 0)) {
    each_vector(
        [&](char* to, Int from, bool exists) { copy_async<16, true>(to, x + from, exists); });
  } else {
    each_vector([&](char* to, Int from, bool exists) {
      if (exists && params.x_span.contains(from, 16)) copy_async<16>(to, x + from);
      else if (exists) params.x_span.template copy_part<Word>(to, x, from);
    });
  }

  // The terms of a run's words are there VECTOR times, so that any pack's are aligned in one copy.
  u16* offsets = (u16*)(staged + params.staged_bytes);
  const int pitch = ((int)params.words.count + 15 & -8) - 1;
#pragma unroll 1
  for (int word = thread; word < words; word += threads) {
    const u16 offset = params.words[word].from;
#pragma unroll
    for (int copy = 0; copy < VECTOR; ++copy) offsets[copy * pitch + word] = offset;
  }
  wait_for_copies();
  __syncthreads();

#pragma unroll 1
  for (int strip = threadIdx.y; strip < SPACING * params.spaced.value; strip += blockDim.y) {
    // A warp's runs are a bank apart, where x has them side by side.
    const int run = SPACING == 1
                        ? strip
                        : params.spaced.remainder(strip) * SPACING + params.spaced.quotient(strip);
    if (run >= params.writes.count) continue;
    const auto write = params.writes[run];
    Word* out = (Word*)(y + (box.to + write.to));
    const u32 run_offset = misalignment + write.from, first = (u64)out / WORD;
    const auto next = [&](int word, u32 every) -> int { return word + -(first + word) % every; };
    const auto staged_word = [&](u32 byte) { return *(const Word*)(staged + byte); };

    // The block writes the words from `begin` to `end`. Those from `head` to `tail` are packs.
    const int begin = box.in_line > 0 ? next(0, SECTOR) : 0, head = next(begin, VECTOR);
    const int end = min(next(params.own_words, SECTOR), words), tail = end - (first + end) % VECTOR;
    const int lead = (first + head) % SECTOR;  // so that each round of stores starts on a sector
#pragma unroll 2
    for (int word = head - lead + threadIdx.x * VECTOR; word < tail; word += STRIP * VECTOR) {
      Vector<u16, VECTOR> own;
      const u16* aligned = offsets + head % VECTOR * pitch + max(word, head);
      own.access[0] = *(const WordOf<2 * VECTOR>*)aligned;
      Word gathered[VECTOR];
#pragma unroll
      for (int k = 0; k < VECTOR; k += 2) {
        const u32 pair = swizzled<SWIZZLES>(own.reg[k / 2] + run_offset * 0x10001, params.swizzle);
        gathered[k] = staged_word(pair & 0xffff), gathered[k + 1] = staged_word(pair >> 16);
      }
      store_if(word >= head, (char*)(out + word), packed(gathered).access[0]);
    }
    if (box.in_line > 0 && words == params.words.count) continue;  // neither end of a line is here
    const auto store_singly = [&](int word, int stop) {
      if (word < stop)
        out[word] = staged_word(swizzled<SWIZZLES>(run_offset + offsets[word], params.swizzle));
    };
    store_singly(begin + threadIdx.x, head);
    store_singly(tail + threadIdx.x, end);
  }
}
