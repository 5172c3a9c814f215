// Finds the last term for each target, for reduce="last". Every term claims its target with an
// integer atomicMax, so the outcome does not depend on the order of the threads.
//
// A claim is the term's position minus the number of positions, as a u32. It rises with the
// position, and zero means that there is none. As an i32 it is also an index that counts from the
// end, so a table with a slot for each target is the indices of a take.
//
// If there are many more targets than terms, the table HASHES them instead, with linear probing. A
// slot then holds no key, since its claim leads to one.
#pragma once
#include "terms.cuh"

template <class Int>
struct ClaimsParams {
  Int terms;                  // in all groups together
  FastDivmod<Int> positions;  // terms per group
  Int slots;                  // per group
};

template <class Lookup, class Int, bool HASHES>
struct Claims {
  Lookup& terms;
  const ClaimsParams<Int>& params;
  u32* table;  // in global or shared memory, and zero at first

  // Visits the slots in which a term's target may be, until `visit(slot, claim, is_own)` returns
  // true. `is_own(held)` says whether another claim is for the same target.
  template <class Visit>
  __device__ __forceinline__ void probe(Int term, Int target, Visit visit) const {
    const Int group = params.positions.quotient(term), end = (group + 1) * params.positions.value;
    const auto is_own = [&](u32 held) {
      return !HASHES || terms.target_of(end + (i32)held) == target;
    };
    Int slot = HASHES ? __umul64hi(target * 0x9e3779b97f4a7c15ull, params.slots) : target;
    while (!visit(table + (group * params.slots + slot), (u32)(term - end), is_own))
      slot = slot + 1 < params.slots ? slot + 1 : 0;
  }

  __device__ __forceinline__ void claim(Int term) const {
    const Int target = terms.target_of(term);
    // Atomics on one address take turns, so a term makes none if it can see that it loses. Runs of
    // equal indices and frequent indices show in two later terms, which other lanes load anyway.
    const Int last = (params.positions.quotient(term) + 1) * params.positions.value - 1;
    const Int next = min(term + 1, last), ahead = min(term | WARP - 1, last);
    const bool loses = (next > term & terms.target_of(next) == target) |
                       (ahead > term & terms.target_of(ahead) == target);
    if (target < 0 || loses) return;
    probe(term, target, [](u32* slot, u32 claim, auto is_own) {
      u32 held = peek(slot);
      if (HASHES && !held && !(held = atomicCAS(slot, 0, claim))) return true;
      if (!is_own(held)) return false;
      if (held < claim) atomicMax(slot, claim);
      return true;
    });
  }

  // Once all terms have claimed, returns a term's target if it has won, or else a negative number.
  __device__ __forceinline__ Int won_by(Int term) const {
    const Int target = terms.target_of(term);
    if (target < 0) return target;
    bool wins;
    probe(term, target, [&](const u32* slot, u32 claim, auto is_own) {
      const u32 held = *slot;
      wins = held == claim;
      return wins || !held || is_own(held);
    });
    return wins ? target : PADDED;
  }
};
