// The direct gather: each thread reads PACK words from wherever they are and stores them together.
//
// It is right for every layout, and is chosen when no other kernel applies or when there are too
// few rows to fill the GPU with one block a row. Threads follow the output, so stores coalesce;
// loads are scattered and rely on the caches. A lookup that scatters has it the other way round.
#include "assertions.cuh"
#include "axes.cuh"
#include "epilogues.cuh"
#include "lookups.cuh"

// The axes' third array is the addend, or the indices if each row has its own.
template <class Arguments, class Int, int RANK>
struct GatherShape : Arguments {
  Int packs;
  Int stride;  // the permuted axis's stride in the array that is looked up; `axes` lacks it
  Axis<Int> axes[RANK];
};

// axes[AXIS] is the permuted one; a copy or a sum has -1. PACK > 1 only if it is contiguous in y.
// KEEPS: z gets a copy of the given indices, for a backward pass.
template <class Word, class Lookup, class Finish, class Int, int RANK, int AXIS, int PACK,
          int ITEMS, bool KEEPS = false>
__global__ void gather(const char* x, char* y, const void* indices,
                       const GatherShape<typename Lookup::Arguments, Int, RANK> shape, char* z) {
  if constexpr (CHECKING_BLOCKS<Lookup>) {
    if (blockIdx.x == 0) return assert_permutation<Lookup>(indices, shape);
  }
  const Int threads = blockDim.x, block = blockIdx.x - CHECKING_BLOCKS<Lookup>;
  const Int first = block * ITEMS * threads + threadIdx.x;
  bool are_right = true;
  Pack<Word, PACK> packs[ITEMS];
  Int to[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    // Spare threads repeat the last pack: with no branch, all loads are in flight at once.
    const auto place = locate(min(first + item * threads, shape.packs - 1), shape.axes);
    Int sources[PACK] = {};
    if constexpr (AXIS >= 0) {
      look_up<Lookup>(indices, place.coordinate[AXIS], shape.axes[AXIS].extent.value, sources,
                      place.z, shape);
    }
#pragma unroll
    for (int k = 0; k < PACK; ++k) {
      const auto* from =
          (const Word*)(x + (place.x + (Lookup::SCATTERS ? 0 : sources[k] * shape.stride)));
      packs[item].word[k] = Lookup::FILLS && sources[k] < 0 ? Word{} : __ldg(from);
      are_right &= sources[k] != OUT_OF_RANGE;
    }
    if constexpr (Finish::ADDS) {
      packs[item] = Finish::sum(packs[item], Pack<Word, PACK>::load(z + place.z));
    }
    to[item] = place.y + (Lookup::SCATTERS ? sources[0] * shape.stride : 0);
  }
  if constexpr (KEEPS) {
    static_assert(PACK == 1 && ITEMS == 1);  // so there is a thread for each index
    using Entry = typename Lookup::Entry;
    if (first < shape.size) ((Entry*)z)[first] = Lookup::entry((const char*)indices, first, shape);
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (first + item * threads < shape.packs) packs[item].store(y + to[item]);
  }
  assert_indices<Lookup>(are_right);
}
