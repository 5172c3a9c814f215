// Puts the sources or the weights of a scatter's terms into the order of the sorted items.
// scatter.cu may then read them many times, once for each slab, without a sector for each.
//
// Word:       The type of an item of sorted_segments.cuh. x is those items.
// Lookup:     A Terms.
// Bits:       The type of an element of y.
// OF_WEIGHTS: y is the weights, rather than the sources.
#include "terms.cuh"

constexpr int ITEMS = 4;

template <class Arguments>
struct SortedTermsParams : Arguments {
  i64 terms;  // in all groups together
  FastDivmod<i64> positions;
  i64 position_bits;
};

template <class Word, class Lookup, class Bits, bool OF_WEIGHTS>
__global__ void sorted_terms(const char* x, char* y, const void* indices,
                             const SortedTermsParams<typename Lookup::Arguments> params,
                             const void* source, const char* weights) {
  Lookup terms(indices, source, params);
  const i64 first = (i64)blockIdx.x * blockDim.x * ITEMS + first_item<ITEMS>();
  Bits values[ITEMS];
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    const i64 at = min(first + k * WARP, params.terms - 1);
    const u32 position = __ldcs((const Word*)x + at) & (1u << params.position_bits) - 1;
    const i64 term = at - params.positions.remainder(at) + position;
    if constexpr (OF_WEIGHTS) values[k] = terms.template weight_of<Bits>(term, weights);
    // A checked call starts before its check is known, so a bad source must not leave x.
    else values[k] = max((i32)terms.source_of(term, 0), 0);
  }
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    if (first + k * WARP < params.terms) ((Bits*)y)[first + k * WARP] = values[k];
  }
  terms.assert_valid();
}
