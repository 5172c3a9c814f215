// The direct gather: each thread loads words straight from their positions in x, and stores them
// together as a vector.
//
// It handles every layout, and is chosen when no other kernel applies, or when there are too few
// rows to fill the GPU with one block per row. Threads are assigned in the order of the output, so
// stores coalesce, while loads are scattered and rely on the caches. With a lookup that scatters,
// it is the other way round.
//
// Epilogue: A type from epilogues.cuh.
// AXIS:     The position of the permuted axis in `axes`, or -1 for a copy or an addition.
// VECTOR:   Words per store. It exceeds 1 only if the permuted axis is contiguous in y.
// ITEMS:    Vectors per thread.
// KEEPS:    Also copies the device indices to `kept_indices`, for a backward pass.
#include "assertions.cuh"
#include "axes.cuh"
#include "epilogues.cuh"
#include "lookups.cuh"

// In `axes`, z is the addend, or the indices if each row has its own.
template <class Arguments, class Int, int RANK>
struct GatherParams : Arguments {
  Int vectors;  // the number of vectors in y
  Int stride;   // the permuted axis's byte stride in the indexed array, which `axes` omits
  Axis<Int> axes[RANK];
};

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
    // Spare threads repeat the last vector. Without a branch, all loads are in flight at once.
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
