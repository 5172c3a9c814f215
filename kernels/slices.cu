// Whole slices move: each thread writes aligned 16-byte slots of the output, with no staging.
//
// Chosen when what an index selects is a long run of bytes in both arrays, as in x[perm] on a
// matrix. Neighbouring threads take neighbouring slots, so loads and stores both coalesce.
//
// Word is the widest that divides every address. Below 16 bytes, a slice's source and destination
// are out of step: a thread loads the two aligned slots that cover its bytes and shifts them
// together, and the slots at a slice's two ends are stored word by word.
//
// Where indices repeat and x exceeds L2, the slices are cut into slabs, and all indices take one
// slab before any takes the next. Each byte of x then leaves DRAM once.
#include "assertions.cuh"
#include "axes.cuh"
#include "lookups.cuh"

// The axes' third array is the indices, if each row has its own.
template <class Arguments, class Int, int RANK>
struct SlicesParams : Arguments {
  Int vectors;
  Int stride;            // the permuted axis's, in the array that is looked up; `axes` lacks it
  Axis<Int> axes[RANK];  // axes[0] counts the slots of a slice
  Int slice_bytes;
  Span<Int> x_span;
};

// With its elements of ELEMENT bytes in the other order.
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

// axes[AXIS] is the permuted one; a copy has -1.
// If MIRRORED is not 0, a slice runs backwards through x, in elements of that many bytes.
// If SLABS, axes[0] counts the slots of a slab, and the axis after the permuted one the slabs.
template <class Word, class Lookup, class Int, int RANK, int AXIS, int ITEMS, int MIRRORED,
          bool SLABS>
__global__ void slices(const char* x, char* y, const void* indices,
                       const SlicesParams<typename Lookup::Arguments, Int, RANK> params) {
  constexpr int WORD = sizeof(Word), VECTOR = 16 / WORD;
  if constexpr (CHECKING_BLOCKS<Lookup>) {
    if (blockIdx.x == 0) return assert_permutation<Lookup>(indices, params);
  }
  const Int threads = blockDim.x, block = blockIdx.x - CHECKING_BLOCKS<Lookup>;
  const Int first = block * ITEMS * threads + threadIdx.x;
  bool is_valid = true;
  Int from[ITEMS], to[ITEMS], within[ITEMS];
  bool is_filled[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    // Spare threads repeat the last slot: with no branch, all loads are in flight at once.
    auto location = locate(min(first + item * threads, params.vectors - 1), params.axes);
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
      if constexpr (SLABS) __stcs((uint4*)(y + to[item]), vectors[item].access[0]);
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
