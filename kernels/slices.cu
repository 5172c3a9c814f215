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
struct SlicesShape : Arguments {
  Int slots;
  Int stride;            // the permuted axis's, in the array that is looked up; `axes` lacks it
  Axis<Int> axes[RANK];  // axes[0] counts the slots of a slice
  Int slice_bytes;
  Span<Int> x_span;
};

// With its elements of ELEMENT bytes in the other order.
template <int ELEMENT, class Slot>
__device__ __forceinline__ Slot mirrored(Slot slot) {
  constexpr int COUNT = 16 / ELEMENT;
  Pack<typename WordOf<ELEMENT>::Type, COUNT> given, turned;
  given.access[0] = slot.access[0];
#pragma unroll
  for (int k = 0; k < COUNT; ++k) turned.word[k] = given.word[COUNT - 1 - k];
  slot.access[0] = turned.access[0];
  return slot;
}

// axes[AXIS] is the permuted one; a copy has -1.
// If MIRRORED is not 0, a slice runs backwards through x, in elements of that many bytes.
// If SLABS, axes[0] counts the slots of a slab, and the axis after the permuted one the slabs.
template <class Word, class Lookup, class Int, int RANK, int AXIS, int ITEMS, int MIRRORED,
          bool SLABS = false>
__global__ void slices(const char* x, char* y, const void* indices,
                       const SlicesShape<typename Lookup::Arguments, Int, RANK> shape) {
  constexpr int WORD = sizeof(Word), PACK = 16 / WORD;
  if constexpr (CHECKING_BLOCKS<Lookup>) {
    if (blockIdx.x == 0) return assert_permutation<Lookup>(indices, shape);
  }
  const Int threads = blockDim.x, block = blockIdx.x - CHECKING_BLOCKS<Lookup>;
  const Int first = block * ITEMS * threads + threadIdx.x;
  bool are_right = true;
  Int from[ITEMS], to[ITEMS], within[ITEMS];
  bool is_filled[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    // Spare threads repeat the last slot: with no branch, all loads are in flight at once.
    auto place = locate(min(first + item * threads, shape.slots - 1), shape.axes);
    Int index[1] = {}, slot = place.coordinate[0];
    if constexpr (AXIS >= 0) {
      look_up<Lookup>(indices, place.coordinate[AXIS], shape.axes[AXIS].extent.value, index,
                      place.z, shape);
    }
    are_right &= index[0] != OUT_OF_RANGE;
    if constexpr (SLABS) slot += place.coordinate[AXIS + 1] * shape.axes[0].extent.value;
    (Lookup::SCATTERS ? place.y : place.x) += index[0] * shape.stride;
    const int skew = PACK > 1 ? ((u64)y + place.y) % 16 : 0;
    from[item] = place.x + (MIRRORED ? skew + MIRRORED - 16 : -skew);
    to[item] = place.y - skew;
    within[item] = 16 * slot - skew;
    is_filled[item] =
        (Lookup::FILLS && index[0] < 0) || (SLABS && within[item] >= shape.slice_bytes);
  }
  Pack<Word, PACK> slots[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    slots[item] =
        is_filled[item] ? Pack<Word, PACK>{} : load_slot<Word>(x, from[item], shape.x_span);

  const Span<Int> slice{0, shape.slice_bytes};
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (first + item * threads >= shape.slots) break;
    if constexpr (MIRRORED > 0) slots[item] = mirrored<MIRRORED>(slots[item]);
    if ((PACK == 1 && !SLABS) || slice.holds(within[item], 16)) {
      if constexpr (SLABS) __stcs((uint4*)(y + to[item]), slots[item].access[0]);
      else slots[item].store(y + to[item]);
    } else if constexpr (PACK > 1) {
#pragma unroll
      for (int k = 0; k < PACK; ++k) {
        if (slice.holds(within[item] + k * WORD, WORD))
          ((Word*)(y + to[item]))[k] = slots[item].word[k];
      }
    }
  }
  assert_indices<Lookup>(are_right);
}
