// Moves one slice for each term, with an index on both sides. Threads take the words of the terms
// in order, so loads and stores coalesce if slices are long.
//
// MODE:   CLAIMED is reduce="last". A term that has won in `table` (see claims.cuh) goes from its
//         source to its target. Lookup is a Terms.
//         CLAIMING is the same for so few terms that each block can make its own table, in shared
//         memory, which saves a memset and a launch.
//         DISTINCT is the same for terms whose targets all differ, and needs no table.
//         SORTED is a take. Lookup is a SortedSegments in `table`, and each item goes from its key
//         to its position. Neighbouring items then read the same slice, which leaves DRAM only
//         once.
// AXIS:   The position in `axes` of the axis that counts a group's terms.
// ITEMS:  Words per thread.
#include "claims.cuh"
#include "sorted_segments.cuh"

enum Mode { CLAIMED, CLAIMING, DISTINCT, SORTED };

// In `axes`, z counts the terms.
template <class Arguments, class Int, int RANK>
struct PairsParams : Arguments {
  ClaimsParams<Int> claims;
  Int words;
  Int x_step, y_step;  // the byte strides of the indexed axis, which `axes` omits
  Axis<Int> axes[RANK];
};

template <class Word, class Lookup, class Int, int RANK, int AXIS, int ITEMS, Mode MODE,
          bool HASHES>
__global__ void pairs(
    const char* x, char* y, const void* indices,
    const __grid_constant__ PairsParams<typename Lookup::Arguments, Int, RANK> params,
    const void* source, u32* table) {
  const Int threads = blockDim.x, first = (Int)blockIdx.x * ITEMS * threads + (Int)threadIdx.x;
  // Spare threads repeat the last word, so that all loads are in flight at once.
  const auto location_of = [&](int item) {
    return locate(min(first + item * threads, params.words - 1), params.axes);
  };
  Word words[ITEMS];
  Int sources[ITEMS], targets[ITEMS];
  const auto store = [&] {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      if (first + item * threads < params.words && targets[item] >= 0)
        __stcs((Word*)(y + (location_of(item).y + targets[item] * params.y_step)),
               sources[item] < 0 ? Word{} : words[item]);
    }
  };
  // A skipped term loads the first slice, since a branch would keep the loads from overlapping.
  const auto load = [&] {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item)
      words[item] = __ldg(
          (const Word*)(x + (location_of(item).x + max(sources[item], Int{}) * params.x_step)));
  };

  if constexpr (MODE == SORTED) {
    const Lookup sorted(table, 0, params);
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const auto both = __ldg(sorted.items + location_of(item).z);
      const Int key = both >> (int)params.position_bits;
      targets[item] = both & (1u << (int)params.position_bits) - 1;
      sources[item] = key < (Int)params.size ? key : PADDED;
    }
    load();
    store();
  } else {
    Lookup terms(indices, source, params);
    const Claims<Lookup, Int, HASHES> claims{terms, params.claims,
                                             MODE == CLAIMING ? (u32*)shared_memory() : table};
    // Most terms win, so all are loaded before that is known.
#pragma unroll
    for (int item = 0; item < ITEMS; ++item)
      sources[item] = terms.source_of(location_of(item).z, location_of(item).coordinate[AXIS]);
    load();
    if constexpr (MODE == CLAIMING) {
      const int slots = params.claims.positions.quotient(params.claims.terms) * params.claims.slots;
      for (int slot = threadIdx.x; slot < slots; slot += threads) claims.table[slot] = 0;
      __syncthreads();
      for (int term = threadIdx.x; term < params.claims.terms; term += threads) claims.claim(term);
      __syncthreads();
    }
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const Int term = location_of(item).z;
      targets[item] = MODE == DISTINCT ? terms.target_of(term) : claims.won_by(term);
    }
    store();
    terms.assert_valid();
  }
}
