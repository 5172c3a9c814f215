// What cluster.cu and two_pass.cu share. Both cut a row into chunks that fit in shared memory. They
// first partition the words by their destination chunk, moving them in contiguous runs, and then
// put each chunk in order with one more gather from shared memory.
#pragma once
#include "axes.cuh"
#include "ptx.cuh"

// For the `addresses` table of cluster.cu: the address of a vector that is not sent, and the
// multipliers of the bit fields that hold the receiving block and the source position.
constexpr u32 NOT_SENT = ~0u, RECEIVER = 1 << 28, SOURCE = 1 << 18;
// The words that a thread of two_pass.cu partitions for each load of indices.
constexpr int ITEMS_PER_LOAD = 8;

template <int RANK>
struct LongRows {
  i64 count;             // the number of rows
  Axis<i64> axes[RANK];  // from a row's number to its offsets
  Span<i64> x_span, y_span;
};

// Copies a few bytes word by word, where a wide load would reach outside the array.
template <class Word>
__device__ __forceinline__ void copy_words(char* to, const char* from, int begin, int end) {
#pragma unroll 1
  for (int k = begin; k < end; k += sizeof(Word)) *(Word*)(to + k) = *(const Word*)(from + k);
}

// One thread's part of the final gather: the positions in shared memory of its STEPS vectors of a
// chunk of y. If UNALIGNED, the words before the chunk's first aligned vector (its head) and after
// its last are stored one by one. STREAMS_TABLE marks the table evict-first.
template <class Word, int THREADS, int STEPS, bool UNALIGNED, bool STREAMS_TABLE = false>
struct OutputGather {
  static constexpr int VECTOR = 16 / sizeof(Word);
  using Indices = Vector<u16, VECTOR>;

  Indices vectors[STEPS];
  u32 single;

  template <class Element>
  static __device__ __forceinline__ int head(const Element* out, int words) {
    return UNALIGNED ? min((int)(-(u64)out / sizeof(Element) % VECTOR), words) : 0;
  }

  // The word that this thread stores on its own. There is none if the result is not below `words`.
  static __device__ __forceinline__ int single_word(int head, int words) {
    return (int)threadIdx.x < head ? threadIdx.x : threadIdx.x + (words - head) / VECTOR * VECTOR;
  }

  // Loads the positions. They are valid for this chunk in every row of y that has this `head`.
  __device__ __forceinline__ void fetch(const u16* table, int head, int words) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const u16* from = table + min(head + (step * THREADS + (int)threadIdx.x) * VECTOR, words);
      if constexpr (UNALIGNED)
        vectors[step] = UnalignedVector<u16, VECTOR>::template load<STREAMS_TABLE>(from).shifted();
      else vectors[step] = Indices::template load<STREAMS_TABLE>(from);
    }
    if constexpr (UNALIGNED) single = __ldg(table + min(single_word(head, words), words));
  }

  // Passes `visit` the position in the chunk of each of this thread's vectors, and its indices.
  template <class Visit>
  __device__ __forceinline__ void each(int head, int words, Visit visit) const {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int word = head + (step * THREADS + (int)threadIdx.x) * VECTOR;
      if (word + VECTOR <= words) visit(word, vectors[step]);
    }
  }

  // Stores the chunk, with `gather` making each vector from its indices. STREAMS marks the stores
  // evict-first in L2.
  template <bool STREAMS, class Gather>
  __device__ __forceinline__ void write(const char* staged, Word* out, int words,
                                        Gather gather) const {
    each(head(out, words), words, [&](int word, const Indices& indices) {
      const auto vector = gather(staged, indices);
      if constexpr (STREAMS) __stcs((uint4*)(out + word), vector.access[0]);
      else vector.store(out + word);
    });
    if constexpr (UNALIGNED) {
      const int word = single_word(head(out, words), words);
      if (word < words) out[word] = ((const Word*)staged)[single];
    }
  }
};
