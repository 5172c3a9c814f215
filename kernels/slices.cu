// Moves whole slices, without shared memory: each thread writes aligned 16-byte vectors of y.
//
// It is chosen when an index selects a long contiguous slice in both arrays, as in x[perm] on a
// matrix. Consecutive threads take consecutive vectors, so both loads and stores coalesce.
//
// Word is the widest type that divides every address. If it is under 16 bytes, a slice's source and
// destination are misaligned relative to each other. A thread then loads the two aligned vectors
// that cover its bytes and funnel-shifts them, and the two ends of a slice are stored word by word.
//
// If indices repeat and x exceeds L2, the slices are cut into slabs, and every index is applied to
// one slab before any is applied to the next. Each byte of x then leaves DRAM only once.
//
// Slabs of one cache line use DRAM less well, and gain nothing if neighbouring indices are close,
// as sorted ones are. The threads then all look at the same few indices, and if those are close
// they go through whole slices after all.
//
// AXIS:     The position of the permuted axis in `axes`, or -1 for a copy.
// ITEMS:    Vectors per thread.
// MIRRORED: If it is not 0, a slice runs backwards through x, in elements of that many bytes.
// SLABS:    axes[0] counts the vectors of a slab, and axes[AXIS + 1] counts the slabs.
// SAMPLES:  The threads first look whether indices are close. There is one row, and AXIS is 1.
// STREAMS:  Stores are marked evict-first, so that L2 keeps slices that are read again.
#include "assertions.cuh"
#include "axes.cuh"
#include "lookups.cuh"

// In `axes`, z is the indices, if each row has its own.
template <class Arguments, class Int, int RANK>
struct SlicesParams : Arguments {
  Int vectors;           // the number of 16-byte vectors that `axes` counts
  Int stride;            // the permuted axis's byte stride in the indexed array; not in `axes`
  Axis<Int> axes[RANK];  // axes[0] counts the vectors of a slice
  Int slice_bytes;       // bytes that one index selects
  Span<Int> x_span;
};

// Reverses the order of a vector's elements, which have ELEMENT bytes each.
template <int ELEMENT, class Words>
__device__ __forceinline__ Words mirrored(Words vector) {
  constexpr int COUNT = 16 / ELEMENT;
  Vector<WordOf<ELEMENT>, COUNT> forward, backward;
  forward.access[0] = vector.access[0];
#pragma unroll
  for (int k = 0; k < COUNT; ++k) backward.word[k] = forward.word[COUNT - 1 - k];
  vector.access[0] = backward.access[0];
  return vector;
}

template <class Word, class Lookup, class Int, int RANK, int AXIS, int ITEMS, int MIRRORED,
          bool SLABS, bool SAMPLES, bool STREAMS>
__global__ void slices(const char* x, char* y, const void* indices,
                       const SlicesParams<typename Lookup::Arguments, Int, RANK> params) {
  constexpr int WORD = sizeof(Word), VECTOR = 16 / WORD;
  if constexpr (CHECKING_BLOCKS<Lookup>) {
    if (blockIdx.x == 0) return assert_permutation<Lookup>(indices, params);
  }
  const Int threads = blockDim.x, block = blockIdx.x - CHECKING_BLOCKS<Lookup>;
  const Int first = block * ITEMS * threads + threadIdx.x;
  bool are_close = SAMPLES;
  if constexpr (SAMPLES) {
    constexpr int PAIRS = 3, CLOSE = 64;
#pragma unroll
    for (int k = 1; k <= PAIRS; ++k) {
      const Int at = params.axes[1].extent.value / (PAIRS + 1) * k;
      const u32 a = Lookup::entry((const char*)indices, at, params),
                b = Lookup::entry((const char*)indices, at + 1, params);
      are_close &= b - a + CLOSE <= 2 * CLOSE;
    }
  }
  bool is_valid = true;
  Int from[ITEMS], to[ITEMS], within[ITEMS];
  bool is_filled[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    // Spare threads repeat the last vector. Without a branch, all loads are in flight at once.
    Int number = min(first + item * threads, params.vectors - 1);
    if constexpr (SAMPLES) {
      const Int part = params.axes[0].extent.quotient(number),
                slice = params.axes[2].extent.quotient(part);
      const Int slab = part - slice * params.axes[2].extent.value;
      if (are_close)
        number += (slab * params.axes[1].extent.value + slice - part) * params.axes[0].extent.value;
    }
    auto location = locate(number, params.axes);
    Int index[1] = {}, vector = location.coordinate[0];
    if constexpr (AXIS >= 0) {
      look_up<Lookup>(indices, location.coordinate[AXIS], params.axes[AXIS].extent.value, index,
                      location.z, params);
    }
    is_valid &= index[0] != OUT_OF_RANGE;
    if constexpr (SLABS) vector += location.coordinate[AXIS + 1] * params.axes[0].extent.value;
    (Lookup::SCATTERS ? location.y : location.x) += index[0] * params.stride;
    const int misalignment = VECTOR > 1 ? ((u64)y + location.y) % 16 : 0;
    from[item] = location.x + (MIRRORED ? misalignment + MIRRORED - 16 : -misalignment);
    to[item] = location.y - misalignment;
    within[item] = 16 * vector - misalignment;
    is_filled[item] =
        (Lookup::FILLS && index[0] < 0) || (SLABS && within[item] >= params.slice_bytes);
  }
  Vector<Word, VECTOR> vectors[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    vectors[item] = is_filled[item] ? Vector<Word, VECTOR>{}
                                    : load_16_bytes<Word>(x, from[item], params.x_span);

  const Span<Int> slice{0, params.slice_bytes};
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (first + item * threads >= params.vectors) break;
    if constexpr (MIRRORED > 0) vectors[item] = mirrored<MIRRORED>(vectors[item]);
    if ((VECTOR == 1 && !SLABS) || slice.contains(within[item], 16)) {
      if constexpr (STREAMS) __stcs((uint4*)(y + to[item]), vectors[item].access[0]);
      else vectors[item].store(y + to[item]);
    } else if constexpr (VECTOR > 1) {
#pragma unroll
      for (int k = 0; k < VECTOR; ++k) {
        if (slice.contains(within[item] + k * WORD, WORD))
          ((Word*)(y + to[item]))[k] = vectors[item].word[k];
      }
    }
  }
  assert_indices<Lookup>(is_valid);
}
