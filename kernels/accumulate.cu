// Sums with repeats, straight from global memory: a thread adds up one list, for ROWS words.
//
// It is right for every layout, and at its best where an index selects a long run of bytes, since
// neighbouring threads then share a list and their loads coalesce. Each level of partial sums is a
// launch of its own, which writes to scratch memory.
#include "axes.cuh"
#include "lookups.cuh"
#include "totals.cuh"

// cuperm/_planning/families/accumulate.py describes the table.
constexpr u32 OF_PARTIALS = 1u << 31, PADDING = 0xffff;
constexpr int BATCH = 4;  // entries whose loads are in flight at once

// The partial sums are the axes' third array.
template <class Int, int RANK>
struct AccumulateShape {
  Int threads;
  Int x_step, z_step;  // from one entry to the next; the lists' axis has no such strides
  Int first_list;
  Int units_at;  // in the table, in bytes
  Axis<Int> axes[RANK];
  Spread<Int> spread;
};

// `read` takes an entry and a row.
template <class Index, class Sums, int ROWS, class Read>
__device__ __forceinline__ void add_up(Sums (&totals)[ROWS], const char* units, u32 unit, u32 end,
                                       Read read) {
  constexpr int UNIT = sizeof(Index) == 2 ? 4 : 1;  // entries in one load
  using Unit = Pack<Index, UNIT>;
  using Term = decltype(read(0, 0));
#pragma unroll 1
  for (; unit < end; unit += BATCH / UNIT) {
    Term terms[BATCH][ROWS];
#pragma unroll
    for (int u = 0; u < BATCH / UNIT; ++u) {
      const bool exists = u == 0 || unit + u < end;
      const auto entries = Unit::load((const Unit*)units + unit + (exists ? u : 0));
#pragma unroll
      for (int k = 0; k < UNIT; ++k) {
        const u32 entry = UNIT == 1 ? entries.reg[0] : entries.reg[k / 2] >> k % 2 * 16 & 0xffff;
        const bool is_term = exists && (k == 0 || entry != PADDING);
        // A total starts at +0, so it is never -0, and adding a zero leaves its bits alone.
#pragma unroll
        for (int row = 0; row < ROWS; ++row)
          terms[u * UNIT + k][row] = is_term ? read(entry, row) : Term{};
      }
    }
#pragma unroll
    for (int k = 0; k < BATCH; ++k) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) totals[row].add(terms[k][row]);
    }
  }
}

// axes[AXIS] counts the lists, and axes[SPREAD] is the one that is spread.
// DEEP:    there are partial sums.
// PARTIAL: y is the scratch memory, and takes the totals as they are.
template <class Word, class Lookup, class Number, class Index, bool DEEP, class Int, int RANK,
          int AXIS, int SPREAD, int ROWS, bool PARTIAL>
__global__ void accumulate(const char* x, char* y, const void* given,
                           const AccumulateShape<Int, RANK> shape, const char* partials) {
  using Sums = Totals<Number, Word>;
  const Int thread = (Int)blockIdx.x * (Int)blockDim.x + (Int)threadIdx.x;
  if (thread >= shape.threads) return;
  const auto place = locate(thread, shape.axes);
  const auto spread = [&](int row) { return shape.spread.at(place.coordinate[SPREAD], row); };
  const u32* starts = (const u32*)Lookup::table(given) + shape.first_list + place.coordinate[AXIS];
  const char* units = (const char*)Lookup::table(given) + shape.units_at;
  const u32 start = __ldg(starts), end = __ldg(starts + 1) % OF_PARTIALS;

  Sums totals[ROWS] = {};
  if (DEEP && start >= OF_PARTIALS) {
    add_up<Index>(totals, units, start % OF_PARTIALS, end, [&](Int entry, int row) {
      return *(const Sums*)(partials + (place.z + spread(row).z + entry * shape.z_step));
    });
  } else {
    add_up<Index>(totals, units, start, end, [&](Int entry, int row) {
      return __ldg((const Word*)(x + (place.x + spread(row).x + entry * shape.x_step)));
    });
  }
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (!shape.spread.has(place.coordinate[SPREAD], row)) return;
    char* to = y + (place.y + spread(row).y);
    if constexpr (PARTIAL) totals[row].store((Sums*)to);
    else totals[row].store((Word*)to);
  }
}
