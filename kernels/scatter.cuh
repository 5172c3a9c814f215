// What scatter.cu and scatter_finish.cu share: how threads divide the work, and where the partial
// sums are.
//
// A column is one word of every slice of a group. Neighbouring threads take neighbouring columns
// for the same task, so their loads coalesce if slices are long. The columns are cut into slabs,
// and the grid goes through all tasks of one slab before the next.
#pragma once
#include "axes.cuh"
#include "reductions.cuh"
#include "sorted_segments.cuh"

// In `axes` and `groups`, z is the weights.
template <class Int, int RANK, int GROUPS>
struct ScatterParams : SortedParams {
  Int threads;            // the number of threads that have work
  FastDivmod<Int> width;  // threads per task and slab, and the spacing of a thread's columns
  FastDivmod<Int> tasks;
  FastDivmod<Int> group_segments;
  Int segments, columns;
  Int round_bits;  // a thread goes through 2^round_bits sets of columns
  Int slots;       // for the partial sums of one group
  Int x_step, y_step, weight_step;
  Axis<Int> axes[RANK];  // counts the columns
  Axis<Int> groups[GROUPS ? GROUPS : 1];

  struct Share {
    Int task, first_column;
  };

  // A thread has `each` columns in all.
  __device__ __forceinline__ Share share_of(Int thread, int each) const {
    const Int in_slabs = width.quotient(thread), slab = tasks.quotient(in_slabs);
    return {in_slabs - slab * tasks.value, slab * each * width.value + width.remainder(thread)};
  }

  __device__ __forceinline__ Offsets<Int> of_group(Int group) const {
    if constexpr (GROUPS) return locate(group, groups);
    else return {};
  }

  __device__ __forceinline__ Int in_y(Int group, Int key, Int column) const {
    return of_group(group).y + key * y_step + locate(column, axes).y;
  }

  // The index of a partial sum
  __device__ __forceinline__ i64 partial(i64 group, u32 slot, Int column) const {
    return (group * slots + slot) * columns + column;
  }

  // From level 2 on, each chunk of partial sums counts how many have arrived. This is the index of
  // the count for the chunk that begins at `slot`.
  __device__ __forceinline__ i64 arrival(i64 group, u32 slot, Int column) const {
    const u32 on_level_1 = positions / (CHUNK / 2);
    return (group * (slots - on_level_1) + slot - on_level_1) * columns + column;
  }
};
