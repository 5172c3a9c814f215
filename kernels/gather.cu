// The direct gather: each thread reads VECTOR words from wherever they are and stores them
// together.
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
struct GatherParams : Arguments {
  Int vectors;
  Int stride;  // the permuted axis's stride in the array that is looked up; `axes` lacks it
  Axis<Int> axes[RANK];
};

// axes[AXIS] is the permuted one; a copy or a sum has -1. VECTOR > 1 only if it is contiguous in y.
// KEEPS: `kept_indices` gets a copy of the given indices, for a backward pass.
template <class Word, class Lookup, class Epilogue, class Int, int RANK, int AXIS, int VECTOR,
          int ITEMS, bool KEEPS>
__global__ void gather(const char* x, char* y, const void* indices,
                       const GatherParams<typename Lookup::Arguments, Int, RANK> params,
                       char* kept_indices, const char* addend) {
  if constexpr (CHECKING_BLOCKS<Lookup>) {
    if (blockIdx.x == 0) return assert_permutation<Lookup>(indices, params);
  }
  const Int threads = blockDim.x, block = blockIdx.x - CHECKING_BLOCKS<Lookup>;
  const Int first = block * ITEMS * threads + threadIdx.x;
  bool is_valid = true;
  Vector<Word, VECTOR> vectors[ITEMS];
  Int to[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    // Spare threads repeat the last pack: with no branch, all loads are in flight at once.
    const auto location = locate(min(first + item * threads, params.vectors - 1), params.axes);
    Int sources[VECTOR] = {};
    if constexpr (AXIS >= 0) {
      look_up<Lookup>(indices, location.coordinate[AXIS], params.axes[AXIS].extent.value, sources,
                      location.z, params);
    }
#pragma unroll
    for (int k = 0; k < VECTOR; ++k) {
      const auto* from =
          (const Word*)(x + (location.x + (Lookup::SCATTERS ? 0 : sources[k] * params.stride)));
      vectors[item].word[k] = Lookup::FILLS && sources[k] < 0 ? Word{} : __ldg(from);
      is_valid &= sources[k] != OUT_OF_RANGE;
    }
    if constexpr (Epilogue::ADDS) {
      vectors[item] = Epilogue::sum(vectors[item], Vector<Word, VECTOR>::load(addend + location.z));
    }
    to[item] = location.y + (Lookup::SCATTERS ? sources[0] * params.stride : 0);
  }
  if constexpr (KEEPS) {
    static_assert(VECTOR == 1 && ITEMS == 1);  // so there is a thread for each index
    using Entry = typename Lookup::Entry;
    if (first < params.size)
      ((Entry*)kept_indices)[first] = Lookup::entry((const char*)indices, first, params);
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (first + item * threads < params.vectors) vectors[item].store(y + to[item]);
  }
  assert_indices<Lookup>(is_valid);
}
