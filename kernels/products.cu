// The gradients of a weighted scatter, from one read of its incoming gradient, which is x here.
//
// A team of threads takes one term. Each thread goes through its share of the columns, where a
// column is one word of every slice. It SCALES the word of x at the term's target by the term's
// weight, into y. It also DOTS that word with the term's values, and the team then adds up its
// products in a fixed order.
//
// Lookup:    A Terms.
// Number:    The number type of x, y and the values, from epilogues.cuh.
// Weight:    That of the weights and the dot products.
// TERM_RANK: The number of axes in `terms`.
// ITEMS:     Columns whose loads are in flight at once.
// SORTED:    Teams take the terms in the order of the items in `table` (see sorted_segments.cuh).
//            Neighbouring teams then read the same slice of x, which leaves DRAM only once.
#include "reductions.cuh"
#include "terms.cuh"

// In both sets of axes, z is the values.
template <class Arguments, class Int, int RANK, int TERM_RANK>
struct ProductsParams : Arguments {
  Int count, columns;
  Int team_bits;  // the logarithm of a team's size
  Int position_bits;
  Int x_step, source_step;     // the byte strides that a target and a source are multiplied by
  Axis<Int> axes[RANK];        // counts the columns
  Axis<Int> terms[TERM_RANK];  // counts the terms, of which `dots` has one each, in order
};

template <class Word, class Lookup, class Number, class Weight, class Int, int RANK, int TERM_RANK,
          int ITEMS, bool SCALES, bool DOTS, bool SORTED>
__global__ void products(
    const char* x, char* y, const void* indices,
    const __grid_constant__ ProductsParams<typename Lookup::Arguments, Int, RANK, TERM_RANK> params,
    const void* source, const char* weights, const char* values, char* dots, const u64* table) {
  using Sums = Accumulator<Number, Word>;
  using Total = typename Number::Total;
  using WeightBits = typename Weight::Bits;
  const int team = 1 << params.team_bits, member = threadIdx.x & team - 1;
  Int term = (Int)blockIdx.x * (blockDim.x >> params.team_bits) + (threadIdx.x >> params.team_bits);
  const bool exists = term < params.count;  // a spare team still meets the others at the barrier
  term = min(term, params.count - 1);
  if constexpr (SORTED) term = __ldg(table + term) & (1u << params.position_bits) - 1;
  Lookup terms(indices, source, params);
  const Int target = terms.target_of(term);
  const bool is_term = target >= 0;
  Offsets<Int> origin = locate(term, params.terms);
  origin.x += target * params.x_step, origin.z += terms.source_of(term, 0) * params.source_step;
  WeightBits weight = 0;
  if (SCALES && is_term) weight = terms.template weight_of<WeightBits>(term, weights);

  Total dot = 0;
#pragma unroll 1
  for (Int first = member; exists && first < params.columns; first += ITEMS * team) {
    Word gradients[ITEMS], others[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      const auto column = locate(min(first + k * team, params.columns - 1), params.axes);
      const bool wanted = is_term && first + k * team < params.columns;
      gradients[k] = load_if(wanted, (const Word*)(x + (origin.x + column.x)));
      if constexpr (DOTS)
        others[k] = load_if(wanted, (const Word*)(values + (origin.z + column.z)));
    }
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      if (SCALES && first + k * team < params.columns) {
        __stcs((Word*)(y + (origin.y + locate(first + k * team, params.axes).y)),
               weighted<Number, Weight>(gradients[k], weight).rounded());
      }
      if constexpr (DOTS) {
        const Sums a = Sums::of(gradients[k]), b = Sums::of(others[k]);
#pragma unroll
        for (int n = 0; n < Sums::COUNT; ++n)
          dot = multiply_add_floats(a.total[n], b.total[n], dot);
      }
    }
  }

  if constexpr (DOTS) {
    for (int by = min(team, WARP) / 2; by > 0; by /= 2)
      dot = Number::sum(dot, shuffle(dot, threadIdx.x ^ by));
    if (team > WARP) {
      Total* of_warps = (Total*)shared_memory() + threadIdx.x / WARP;
      if (threadIdx.x % WARP == 0) *of_warps = dot;
      __syncthreads();
      for (int w = 1; member == 0 && w < team / WARP; ++w) dot = Number::sum(dot, of_warps[w]);
    }
    if (exists && member == 0)
      ((WeightBits*)dots)[term] = Weight::round(converted<typename Weight::Total>(dot));
  }
  terms.assert_valid();
}
