// Fills a table of claims.cuh, or reads the winners from a full one. A thread takes one term.
//
// Lookup:   A Terms.
// RESOLVES: x is the full table, and y gets each term's target as an i64, or the size if the term
//           has not won. Otherwise y is the table.
#include "claims.cuh"

// `winners` counts the terms, and its y is y.
template <class Arguments, class Int, int RANK>
struct ClaimParams : Arguments {
  ClaimsParams<Int> claims;
  Int begin, end;  // the terms of this launch
  Axis<Int> winners[RANK];
};

template <class Word, class Lookup, int RANK, bool HASHES, bool RESOLVES>
__global__ void claim(
    const char* x, char* y, const void* indices,
    const __grid_constant__ ClaimParams<typename Lookup::Arguments, typename Lookup::Position, RANK>
        params,
    const void* source) {
  using Int = typename Lookup::Position;
  // The last terms go first, so that most losers see that they have lost.
  const Int term = params.end - 1 - ((Int)blockIdx.x * (Int)blockDim.x + (Int)threadIdx.x);
  if (term < params.begin) return;
  Lookup terms(indices, source, params);
  const Claims<Lookup, Int, HASHES> claims{terms, params.claims, (u32*)(RESOLVES ? x : y)};
  if constexpr (RESOLVES) {
    const i64 target = claims.won_by(term);
    *(i64*)(y + locate(term, params.winners).y) = target < 0 ? params.targets.size : target;
  } else {
    claims.claim(term);
  }
  terms.assert_valid();
}
