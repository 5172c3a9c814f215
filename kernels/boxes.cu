// A transposing copy for any extents and alignments, in which every wide access is aligned.
//
// It is chosen when odd or short rows would leave tiles.cu with narrow accesses. Each block moves a
// box: a tile over as many axes as it takes to get long contiguous runs in both arrays, even if
// both need the same axis. The block stages each run of x in shared memory as the aligned 16-byte
// vectors that cover it. Strides in shared memory equal those of x modulo 16, so a word's offset
// there is the sum of an offset for its run of y and an offset for its position in that run. The
// block tabulates both while its loads are in flight. It then gathers and stores the aligned
// vectors of each run of y, and stores the few words at the run's ends one by one.
//
// A sector that two blocks each write half of costs as much as some hundred bytes. Where boxes
// follow each other along a contiguous line of y, each therefore also stages a halo, the first
// words of the next box, so that the two can meet at a sector boundary.
//
// All extents are run-time values, and every box is full-sized: the last box along an axis overlaps
// the one before it, and both write the same values to the overlap.
//
// BOXES, READS, WRITES, WORDS: The ranks of the four `Pieces` in BoxesParams.
// STRIP:                       The number of threads that write one run of y.
// SWIZZLES:                    Whether offsets in shared memory are swizzled.
#include "axes.cuh"
#include "lookups.cuh"
#include "ptx.cuh"

template <class Int>
struct PieceOffset {
  Int from, to;  // byte offsets in the source and in the destination
  Int in_line;   // for a box, how many runs of x precede it on its lines of y
};

// An axis that is cut into `pieces` pieces of `size` steps each. The last starts at step `last`.
template <class Int>
struct Cut {
  FastDivmod<Int> pieces;
  Int size, last;
  PieceOffset<Int> stride;
};

// The first `count` pieces of several cut axes, of which the first varies fastest. If OVERLAP, the
// last piece of each axis is moved back so that it is full-sized.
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
  Pieces<Int, BOXES, true> boxes;    // all boxes, from x to y
  Pieces<Int, READS, false> reads;   // a box's runs of x, from x to shared memory
  Pieces<Int, WRITES, true> writes;  // a box's runs of y, from shared memory to y
  Pieces<Int, WORDS, false> words;   // the words of one run of y
  Int own_words;                     // how many of those words precede the halo
  // A line of y ends after `line_reads` runs of x, each of which gives it `read_words` words.
  Int line_reads, read_words;
  FastDivmod<Int> vectors;       // the most 16-byte vectors that it takes to cover a run of x
  Int read_bytes, staged_bytes;  // the size of a run of x, and of the staged box
  FastDivmod<Int> spaced;        // the number of runs of y, divided by SPACING
  Int swizzle;                   // the shift that `swizzled` uses
  Span<Int> x_span;
  Span<Int> interior;  // the offsets in x of boxes whose vectors all lie within x_span
};

// An XOR swizzle against bank conflicts: higher bits of an offset move its 16-byte vector within
// its 128-byte line. It handles two 16-bit offsets at once.
template <bool SWIZZLES>
__device__ __forceinline__ u32 swizzled(u32 pair, u32 swizzle) {
  return SWIZZLES ? pair ^ (pair >> swizzle & 0x00700070) : pair;
}

// Packs words into a vector. Without __byte_perm, the compiler joins eight bytes by 64-bit shifts.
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

  // The table of offsets within a run is stored VECTOR times, at different alignments, so that the
  // offsets of any vector are aligned in one of the copies.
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
    // Where x has a warp's runs side by side, this order puts them one bank apart.
    const int run = SPACING == 1
                        ? strip
                        : params.spaced.remainder(strip) * SPACING + params.spaced.quotient(strip);
    if (run >= params.writes.count) continue;
    const auto write = params.writes[run];
    Word* out = (Word*)(y + (box.to + write.to));
    const u32 run_offset = misalignment + write.from, first = (u64)out / WORD;
    const auto next = [&](int word, u32 every) -> int { return word + -(first + word) % every; };
    const auto staged_word = [&](u32 byte) { return *(const Word*)(staged + byte); };

    // The block writes the words from `begin` to `end`, and those from `head` to `tail` as vectors.
    const int begin = box.in_line > 0 ? next(0, SECTOR) : 0, head = next(begin, VECTOR);
    const int end = min(next(params.own_words, SECTOR), words), tail = end - (first + end) % VECTOR;
    const int lead = (first + head) % SECTOR;  // starts each round of stores on a sector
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
