// A transposition through shared memory: a block reads a tile in the order of x, and writes it in
// the order of y.
//
// It is chosen when x and y are contiguous along different axes. The axes form three groups, each
// indexed as if it were one axis: A is contiguous in x, B is contiguous in y, and M is the rest. A
// tile extends over all three, so it spans as many small axes as it takes to get long contiguous
// runs on both sides.
//
// A permuted axis only changes where a run lies. In B or M, the index applies to x. A is read in
// order, so there the table must hold the inverse permutation, and it applies to y.
//
// Epilogue:  A type from epilogues.cuh.
// A, B, M:   A `Group` for each group of axes.
// RUN:       Words per element of the tile. It exceeds 1 if both arrays share their innermost axis.
// In, Out:   A `Walk` for the loads and one for the stores.
// PAD:       Bytes of padding after each set of staged rows that one vector of y reads across. It
//            puts the sets an odd number of accesses apart, so that neighbouring threads use
//            different banks.
// PACK:      Words that a thread reads from the tile at once. If it exceeds 1, they fill a
//            register, and the thread transposes them into that many vectors, for adjacent rows
//            of y.
// UNALIGNED: Rows of x may start anywhere. Each is staged as the aligned 16-byte vectors that cover
//            it, and has the same misalignment there as in x.
// IN_STRIPS: A warp writes 128 bytes in each of several rows of y, whose words lie side by side in
//            the tile. This must not split sectors, whose halves would be written far apart in
//            time.
// PREFETCH:  Loads also prefetch into L2; see copy_async.
// Z_STAGED:  The addend is laid out like x and staged beside it. Otherwise it is read in y's order.
// THREADS:   Threads per block.
#include "axes.cuh"
#include "epilogues.cuh"
#include "lookups.cuh"
#include "ptx.cuh"

// A group of RANK axes. PERMUTED is the position of the permuted axis among them, or -1, and TILE
// is the tile's extent along the group.
template <int RANK_, int PERMUTED_, int TILE_>
struct Group {
  static constexpr int RANK = RANK_, PERMUTED = PERMUTED_, TILE = TILE_;
  // Offsets that need divisions or lookups are tabulated once per block, not computed per access.
  static constexpr int ENTRIES = (RANK > 1 || PERMUTED >= 0) && TILE <= 256 ? TILE : 0;
};

// How threads traverse a tile on one side: along that side's contiguous group in vectors of VECTOR
// words, then along the other group, and then along M. M_FIRST swaps the last two, for when M has
// the smaller stride. A vector may span rows that are contiguous in memory.
template <int VECTOR_, bool M_FIRST_>
struct Walk {
  static constexpr int VECTOR = VECTOR_;
  static constexpr bool M_FIRST = M_FIRST_;
};

template <class Int, int RANK>
struct GroupParams {
  Int extent;  // the product of the axes' extents
  Axis<Int> axes[RANK];
};

template <class Int, class A, class B, class M>
struct TilesParams {
  // Blocks go along A for `patch_tiles` tiles, then along B for `b_tiles`, then on along A for
  // `a_patches`, and then along M. The resident blocks thus cover a patch that has long runs in
  // both arrays.
  FastDivmod<Int> patch_tiles, b_tiles, a_patches;
  Int step;  // the permuted axis's byte stride in the array that the table applies to
  GroupParams<Int, A::RANK> a;
  GroupParams<Int, B::RANK> b;
  GroupParams<Int, M::RANK> m;
  Span<Int> x_span;
};

// The part of a group that this block's tile covers.
template <class G, class Lookup, class Int, bool SCATTERS = false>
struct Edge {
  const GroupParams<Int, G::RANK>& group;
  Int first, step;
  const void* indices;
  Offsets<Int>* table;

  __device__ __forceinline__ bool has(u32 i) const {
    return G::TILE == 1 || (Int)i < group.extent - first;
  }

  __device__ __forceinline__ Offsets<Int> locate_at(u32 i) const {
    // Past the end of the group, the result only has to be harmless.
    const bool is_linear = G::RANK == 1 && G::PERMUTED < 0;
    auto location =
        locate(is_linear ? first + (Int)i : min(first + (Int)i, group.extent - 1), group.axes);
    if constexpr (G::PERMUTED >= 0) {
      const Int length = group.axes[G::PERMUTED].extent.value;
      (SCATTERS ? location.y : location.x) +=
          step * Lookup::at(indices, location.coordinate[G::PERMUTED], length);
    }
    return location;
  }

  __device__ __forceinline__ void tabulate(u32 thread, u32 threads) const {
    for (int i = thread; i < G::ENTRIES; i += threads) table[i] = locate_at(i);
  }

  __device__ __forceinline__ Offsets<Int> operator[](u32 i) const {
    if constexpr (G::ENTRIES > 0) return table[i];
    else return locate_at(i);
  }

  // Returns the byte offset of a word of a tile's row, in the array where this group is contiguous.
  template <int RUN, int WORD>
  __device__ __forceinline__ Int along(u32 word, Int stride) const {
    return (first + (Int)(word / RUN)) * stride + (Int)(word % RUN * WORD);
  }
};

struct Cell {
  u32 word, other, m;  // the word within its row, and the row's two coordinates
};

template <class W, u32 ROW, u32 OTHERS, u32 MS>
__device__ __forceinline__ Cell cell_of(u32 word) {
  const u32 row = word / ROW;
  if constexpr (W::M_FIRST) return {word % ROW, row / MS, row % MS};
  else return {word % ROW, MS > 1 ? row % OTHERS : row, MS > 1 ? row / OTHERS : 0};
}

template <class Access>
__device__ __forceinline__ void load_if(bool exists, Access& value, const char* from) {
  compute_now(from);
  if (exists) value = __ldg((const Access*)from);
}

// Reads PACK adjacent columns of a tile, four bytes from each row, and transposes them in
// registers.
template <int PITCH_BYTES, class Column, int PACK>
__device__ __forceinline__ void load_columns(Column (&columns)[PACK], const char* top) {
#pragma unroll
  for (int reg = 0; reg < Column::BYTES / 4; ++reg) {
    u32 rows[PACK];
#pragma unroll
    for (int k = 0; k < PACK; ++k) rows[k] = *(const u32*)(top + (reg * PACK + k) * PITCH_BYTES);
#pragma unroll
    for (int k = 0; k < PACK; k += 2) {
      u32 upper = rows[0], lower = rows[1];
      if constexpr (PACK == 4) {  // Interleaving pairs of rows leaves 16-bit words to transpose.
        upper = __byte_perm(rows[0], rows[1], k ? 0x7362 : 0x5140);
        lower = __byte_perm(rows[2], rows[3], k ? 0x7362 : 0x5140);
      }
      columns[k].reg[reg] = __byte_perm(upper, lower, 0x5410);
      columns[k + 1].reg[reg] = __byte_perm(upper, lower, 0x7632);
    }
  }
}

template <class Word, class Lookup, class Epilogue, class Int, class A, class B, class M, int RUN,
          class In, class Out, int PAD, int PACK, bool UNALIGNED, bool IN_STRIPS, bool PREFETCH,
          bool Z_STAGED, int THREADS>
__global__ void __launch_bounds__(THREADS)
    tiles(const char* x, char* y, const void* indices,
          const __grid_constant__ TilesParams<Int, A, B, M> params, const char* addend) {
  constexpr int WORD = sizeof(Word);
  constexpr u32 X_ROW = A::TILE * RUN, Y_ROW = B::TILE * RUN, X_ROWS = B::TILE * M::TILE;
  constexpr u32 PITCH =
      UNALIGNED ? (X_ROW + 2 * In::VECTOR - 2) / In::VECTOR * In::VECTOR : X_ROW;  // in words
  // Whether a vector of y is a column of the staged tile.
  constexpr bool IS_COLUMN = RUN == 1 && Y_ROW % Out::VECTOR == 0;
  constexpr u32 SET = IS_COLUMN ? Out::VECTOR : 1;
  constexpr u32 TILE_BYTES = (X_ROWS * PITCH * WORD + X_ROWS / SET * PAD + 15) / 16 * 16;
  constexpr u32 LOADS = X_ROWS * PITCH / In::VECTOR, STORES = X_ROWS * X_ROW / Out::VECTOR / PACK;
  constexpr int LOAD_ITEMS = (LOADS + THREADS - 1) / THREADS;
  constexpr int STORE_ITEMS = (STORES + THREADS - 1) / THREADS;
  constexpr bool ADDS_DIRECT = Epilogue::ADDS && !Z_STAGED;
  using InVector = Vector<Word, In::VECTOR>;
  using OutVector = Vector<Word, Out::VECTOR>;

  const u32 thread = threadIdx.x;
  __builtin_assume(thread < THREADS);
  const Int block = blockIdx.x, line = params.patch_tiles.quotient(block);
  const Int patch = params.b_tiles.quotient(line);
  const Int a_tile = params.a_patches.remainder(patch) * params.patch_tiles.value +
                     params.patch_tiles.remainder(block);
  if (a_tile * A::TILE >= params.a.extent) return;

  char* staged = shared_memory();
  auto* tables = (Offsets<Int>*)(staged + TILE_BYTES * (1 + Z_STAGED));
  const Edge<A, Lookup, Int, true> a{params.a, a_tile * A::TILE, params.step, indices, tables};
  const Edge<B, Lookup, Int> b{params.b, params.b_tiles.remainder(line) * B::TILE, params.step,
                               indices, a.table + A::ENTRIES};
  const Edge<M, Lookup, Int> m{params.m, params.a_patches.quotient(patch) * M::TILE, params.step,
                               indices, b.table + B::ENTRIES};
  if constexpr (A::ENTRIES + B::ENTRIES + M::ENTRIES > 0) {
    b.tabulate(thread, THREADS);
    a.tabulate((thread + THREADS / 2) % THREADS, THREADS);
    m.tabulate(THREADS - 1 - thread, THREADS);
    __syncthreads();
  }

  const auto tile_byte = [](u32 word, u32 in_b, u32 in_m) {
    const u32 row = in_m * B::TILE + in_b;
    return (row * PITCH + word) * WORD + row / SET * PAD;
  };
  const auto x_row = [&](u32 in_b, u32 in_m) {
    return b[in_b].x + m[in_m].x + a.first * RUN * WORD;
  };
  const auto misalignment = [&](u32 in_b, u32 in_m) -> u32 {
    return UNALIGNED ? ((u64)x + x_row(in_b, in_m)) % 16 : 0;
  };
  const auto store_order = [](u32 i) {
    constexpr u32 STRIP = 128 / OutVector::BYTES, ROWS = A::TILE / PACK * M::TILE;
    if constexpr (IN_STRIPS && IS_COLUMN && STRIP < 32 && Y_ROW % (STRIP * Out::VECTOR) == 0) {
      return i / STRIP % ROWS * Y_ROW + (i / STRIP / ROWS * STRIP + i % STRIP) * Out::VECTOR;
    } else {
      return i * Out::VECTOR;
    }
  };
  const auto each_store = [&](auto visit) {
#pragma unroll
    for (int item = 0; item < STORE_ITEMS; ++item) {
      const u32 i = item * THREADS + thread, word = store_order(i);
      Cell cell = cell_of<Out, Y_ROW, A::TILE / PACK, M::TILE>(word);
      cell.other *= PACK;
      const bool exists = b.has(cell.word / RUN) & a.has(cell.other) & m.has(cell.m);
      if (i < STORES) visit(item, word, cell, exists);
    }
  };
  const auto each_load = [&](auto visit) {
#pragma unroll
    for (int item = 0; item < LOAD_ITEMS; ++item) {
      const u32 i = item * THREADS + thread;
      const Cell cell = cell_of<In, PITCH, B::TILE, M::TILE>(i * In::VECTOR);
      if (i < LOADS) visit(item, cell, a.has(cell.word / RUN) & b.has(cell.other) & m.has(cell.m));
    }
  };
  const auto stage = [&](const char* array, Int Offsets<Int>::* offset, Int stride, char* tile) {
    InVector loaded[LOAD_ITEMS] = {};  // for vectors that are too narrow for cp.async
    each_load([&](int item, Cell cell, bool exists) {
      const Int row = b[cell.other].*offset + m[cell.m].*offset;
      const char* from = array + (row + a.template along<RUN, WORD>(cell.word, stride));
      char* to = tile + tile_byte(cell.word, cell.other, cell.m);
      if constexpr (InVector::BYTES < 4) load_if(exists, loaded[item].access[0], from);
      else copy_async<InVector::BYTES, PREFETCH>(to, from, exists);
    });
    if constexpr (InVector::BYTES < 4) {
      each_load([&](int item, Cell cell, bool) {
        loaded[item].store(tile + tile_byte(cell.word, cell.other, cell.m));
      });
    }
  };
  const auto stage_unaligned = [&] {
    const int row_bytes = min((Int)A::TILE, params.a.extent - a.first) * RUN * WORD;
    each_load([&](int, Cell cell, bool) {
      const int within = cell.word * WORD - misalignment(cell.other, cell.m);
      const Int from = x_row(cell.other, cell.m) + within;
      const bool exists = (within < row_bytes) & b.has(cell.other) & m.has(cell.m);
      const bool is_whole = params.x_span.contains(from, 16);
      char* to = staged + tile_byte(cell.word, cell.other, cell.m);
      copy_async<16, PREFETCH>(to, x + from, exists & is_whole);
      if (exists & !is_whole) params.x_span.template copy_part<Word>(to, x, from);
    });
  };
  const auto unstage = [&](const char* tile, u32 word, Cell cell) {
    OutVector vector;
#pragma unroll
    for (int k = 0; k < Out::VECTOR; ++k) {
      const Cell at = cell_of<Out, Y_ROW, A::TILE, M::TILE>(word + k);
      const u32 byte = IS_COLUMN ? tile_byte(cell.other, cell.word, cell.m) + k * PITCH * WORD
                                 : tile_byte(at.other * RUN + at.word % RUN, at.word / RUN, at.m);
      const u32 shift =
          IS_COLUMN ? misalignment(cell.word + k, cell.m) : misalignment(at.word / RUN, at.m);
      vector.word[k] = *(const Word*)(tile + byte + shift);
    }
    return vector;
  };

  OutVector addends[STORE_ITEMS] = {};
  if constexpr (UNALIGNED) stage_unaligned();
  else stage(x, &Offsets<Int>::x, params.a.axes[0].x_stride, staged);
  if constexpr (Z_STAGED)
    stage(addend, &Offsets<Int>::z, params.a.axes[0].z_stride, staged + TILE_BYTES);
  if constexpr (ADDS_DIRECT) {
    each_store([&](int item, u32, Cell cell, bool exists) {
      const Int along = b.template along<RUN, WORD>(cell.word, params.b.axes[0].z_stride);
      load_if(exists, addends[item].access[0], addend + (a[cell.other].z + m[cell.m].z + along));
    });
  }
  wait_for_copies();
  __syncthreads();

  each_store([&](int item, u32 word, Cell cell, bool exists) {
    OutVector vectors[PACK];
    if constexpr (PACK > 1) {
      load_columns<PITCH * WORD>(vectors, staged + tile_byte(cell.other, cell.word, cell.m));
    } else {
      vectors[0] = unstage(staged, word, cell);
    }
    if constexpr (Z_STAGED)
      vectors[0] = Epilogue::sum(vectors[0], unstage(staged + TILE_BYTES, word, cell));
    if constexpr (ADDS_DIRECT) vectors[0] = Epilogue::sum(vectors[0], addends[item]);
    const Int along = b.template along<RUN, WORD>(cell.word, params.b.axes[0].y_stride);
#pragma unroll
    for (u32 row = 0; row < PACK; ++row) {
      store_if(exists & a.has(cell.other + row), y + (a[cell.other + row].y + m[cell.m].y + along),
               vectors[row].access[0]);
    }
  });
}
