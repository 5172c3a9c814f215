// The direct gather: each thread reads PACK words from wherever they are and stores them together.
//
// It is right for every layout, and is chosen when no other kernel applies or when there are too
// few rows to fill the GPU with one block a row. Threads follow the output, so stores coalesce;
// loads are scattered and rely on the caches.
#include "axes.cuh"
#include "orders.cuh"

template <class Int, int RANK>
struct GatherShape {
  Int packs;
  Int x_step;  // the permuted axis's stride in x; its entry in `axes` has none
  Axis<Int> axes[RANK];
};

// axes[AXIS] is the permuted one. PACK > 1 only if it is the output's contiguous axis.
template <class Word, class Order, class Int, int RANK, int AXIS, int PACK, int ITEMS>
__global__ void gather(const char* __restrict__ x, char* __restrict__ y, const void* indices,
                       const GatherShape<Int, RANK> shape) {
  using Indices = Pack<typename Order::Index, PACK>;
  const Int threads = blockDim.x, first = (Int)blockIdx.x * ITEMS * threads + threadIdx.x;
  Pack<Word, PACK> packs[ITEMS];
  Int to[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    // Spare threads repeat the last pack: with no branch, all loads are in flight at once.
    const auto place = locate(min(first + item * threads, shape.packs - 1), shape.axes);
    const auto* entries = Order::table(indices) + place.coordinate[AXIS] * PACK;
    Indices sources;
    if constexpr (Order::IS_TABLE) sources = Indices::load(entries);
#pragma unroll
    for (int k = 0; k < PACK; ++k) {
      if constexpr (!Order::IS_TABLE) sources.word[k] = __ldg(entries + k);
      const Int index = Order::in_bounds(sources.word[k], shape.axes[AXIS].extent.value * PACK);
      packs[item].word[k] = __ldg((const Word*)(x + (place.x + index * shape.x_step)));
    }
    to[item] = place.y;
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (first + item * threads < shape.packs) packs[item].store(y + to[item]);
  }
}
