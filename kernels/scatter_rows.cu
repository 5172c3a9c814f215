// A scatter as a segmented reduction over rows in shared memory. A block loads a tile of whole rows
// as rows.cu does, and each thread reduces one short segment in several of those rows. If there are
// long segments, their partial sums follow, one level after another, in shared memory too.
//
// It is chosen when many rows share their indices, and an index selects too few bytes for the loads
// of scatter.cu to coalesce. Lookup is a SortedSegments that has starts.
//
// Number:    A number type from epilogues.cuh or reductions.cuh.
// ROWS:      Rows per thread.
// LONG_ROWS: Rows per thread in a long segment. With fewer, more lanes share a row's few chunks.
// SLICES:    An index selects more than one word.
// COARSE:    The CSR offsets may be coarse.
// UPDATES:   y's own values take part.
#include "reductions.cuh"
#include "sorted_segments.cuh"
#include "staging.cuh"

// In `rows.tiles`, z counts the groups. All rows of a tile are in one group.
template <int RANK>
struct ScatterRowsParams : SortedParams {
  RowsParams<RANK> rows;
  i32 partials_at;    // their byte offset in shared memory
  i32 partial_words;  // the slots of one row, times the words of a slice
};

template <class Word, class Lookup, class Number, int RANK, int ROWS, int LONG_ROWS, bool SLICES,
          bool COARSE, bool UPDATES>
__global__ void __launch_bounds__(1024, 1)
    scatter_rows(const char* x, char* y, const void* table,
                 const __grid_constant__ ScatterRowsParams<RANK> params) {
  using Sums = Accumulator<Number, Word>;
  using Item = typename Lookup::Item;
  const Tile& tile = params.rows.tile;
  const auto location = locate<i64>(blockIdx.x, params.rows.tiles);
  const int rows = min((i64)tile.rows, params.rows.rows - location.coordinate[0] * tile.rows);
  char* staged = shared_memory() + (tile.x_is_unaligned ? ((u64)x + location.x) % 16 : 0);
  Lookup sorted(table, location.z, params);
  compute_now((const char*&)sorted.items), compute_now((const char*&)sorted.starts);
  const auto terms_of = [&](int row, u32 within) {
    u32 offset = staged - shared_memory() + row * tile.pitch + within * sizeof(Word);
    keep_packed(offset);  // or it is computed again for every term
    return shared_memory() + offset;
  };
  const u32 step = SLICES ? tile.slice_words.value : 1;
  const auto slice_of = [&](u32 word) -> u32 {
    return SLICES ? tile.slice_words.quotient(word) : word;
  };

  // Rows past the end of the array hold stale words, whose sums are never written. The next three
  // take the totals of consecutive rows.
  const auto add_term = [&](auto& totals, const char* terms, u32 position, bool exists = true) {
    // A branch would keep the loads of a batch apart, so a missing term reads the first one.
    const char* term = terms + (exists ? position : 0) * step * sizeof(Word);
#pragma unroll
    for (int k = 0; k < length_of(totals); ++k) {
      const Word word = *(const Word*)(term + k * tile.pitch);
      auto sum = totals[k];
      sum.add(word);
      totals[k] = exists ? sum : totals[k];
    }
  };
  // The lanes' items lie apart, so each load is a whole aligned vector of them. The table has room
  // for that past its last item.
  const auto add_terms = [&](auto& totals, const char* terms, int first, int end) {
    constexpr int COUNT = 16 / sizeof(Item);
    using Items = Vector<Item, COUNT>;
    const u32 skipped = (u64)(sorted.items + first) % 16 / sizeof(Item), count = end - first;
    const Items* from = (const Items*)(sorted.items + first - skipped);
    Items next = Items::load(from);
#pragma unroll 1
    for (int at = -skipped; at < (int)count; at += COUNT) {
      const Items items = next;
      next = Items::load(from += at + COUNT < (int)count);
#pragma unroll
      for (int k = 0; k < COUNT; ++k)
        add_term(totals, terms, sorted.position_of(items.word[k]), (u32)(at + k) < count);
    }
  };
  const auto write = [&](auto& totals, int row, u32 count, u32 word) {
    const i64 stride = params.rows.y_row_stride;
    char* to = y + location.y + row * stride + word * sizeof(Word);
    Word before[ROWS];
#pragma unroll
    for (int k = 0; k < length_of(totals); ++k)
      before[k] = load_if(UPDATES && row + k < rows, (const Word*)(to + k * stride));
#pragma unroll
    for (int k = 0; k < length_of(totals); ++k, to += stride)
      store_if(row + k < rows, to, result_of<UPDATES>(totals[k], count, before[k]));
  };

  // A task reduces a chunk of the sums on a level, where level 0 is the terms. It finds that chunk
  // from a slot: for the terms the slot to fill, and otherwise the chunk's first.
  constexpr int SPLIT = ROWS / LONG_ROWS;  // tasks for each word of a slot
  const int first_row = threadIdx.y * ROWS;
  const auto items_per_slot = [](int level) { return 1u << (5 * max(level, 1) - 1); };
  const auto tasks_on = [&](int level) {
    return sorted.positions / items_per_slot(level) * step * SPLIT;
  };
  const auto key_for = [&](int level, u32 task) {
    return sorted.key_at((slice_of(task / SPLIT) + 1) * items_per_slot(level) - 1);
  };
  const auto segment_for = [&](Item key) {
    return key < params.size ? sorted.template segment_of<COARSE>(key) : Range{};
  };
  const auto reduce_long = [&](int level, u32 task, Item key, Range segment) {
    if (segment.length() <= 2 * items_per_slot(level)) return;
    const u32 word = task / SPLIT, within = word - slice_of(word) * step;
    const u32 sums = sorted.sums_on(max(level, 1), segment.length());
    u32 number = slice_of(word) - segment.start / items_per_slot(level);
    if (number >= sums || (level > 0 && number % CHUNK)) return;
    const int row = first_row + task % SPLIT * LONG_ROWS;
    Sums* partials = (Sums*)(shared_memory() + params.partials_at) + row * params.partial_words;
    Sums totals[LONG_ROWS] = {};
    if (level == 0) {
      const u32 first = segment.start + CHUNK * number;
      add_terms(totals, terms_of(row, within), first, min(first + CHUNK, segment.end));
    } else {
      const Sums* from = partials + sorted.slots_below(level) * step + word;
#pragma unroll 1
      for (u32 done = 0; done < min(CHUNK, sums - number); ++done, from += step) {
#pragma unroll
        for (int k = 0; k < LONG_ROWS; ++k) totals[k].add(from[k * params.partial_words]);
      }
      if (sums <= CHUNK) return write(totals, row, segment.length(), key * step + within);
      number /= CHUNK;
    }
    Sums* to = partials + (sorted.first_slot(level + 1, segment.start) + number) * step + within;
#pragma unroll
    for (int k = 0; k < LONG_ROWS; ++k) to[k * params.partial_words] = totals[k];
  };

  // The table comes from L2, so a segment is looked up two rounds ahead and its first term one
  // round ahead. The first lookups start before the tile is loaded.
  const auto segment_at = [&](u32 word) {
    return sorted.template segment_of<COARSE>(slice_of(min(word, (u32)tile.row_words - 1)));
  };
  const auto first_of = [&](Range segment) {
    return sorted.low_bits_at(min(segment.start, sorted.positions - 1));
  };
  // If there are few tasks for the terms, they run beside the short segments rather than after.
  const bool is_early = tasks_on(0) <= tile.width;
  const Item early_key =
      is_early && threadIdx.x < tasks_on(0) ? key_for(0, threadIdx.x) : params.size;
  Range next = segment_at(threadIdx.x), second = segment_at(threadIdx.x + tile.width);
  load_tile<Word>(x, location.x, rows, staged, threadIdx.y * tile.width + threadIdx.x, tile,
                  params.rows);
  const Range early = segment_for(early_key);
  u32 next_item = first_of(next), longest = 0;
  wait_for_copies();
  __syncthreads();
  reduce_long(0, threadIdx.x, early_key, early);

#pragma unroll 1
  for (u32 word = threadIdx.x; word < tile.row_words; word += tile.width) {
    const Range segment = next;
    const u32 position = sorted.position_of(next_item), within = word - slice_of(word) * step;
    next = second, second = segment_at(word + 2 * tile.width), next_item = first_of(next);
    longest = max(longest, segment.length());
    if (segment.length() > CHUNK || (UPDATES && segment.length() == 0)) continue;
    Sums totals[ROWS] = {};
    const char* terms = terms_of(first_row, within);
    if (segment.length()) add_term(totals, terms, position);
    if constexpr (ROWS < 4) {
      if (segment.length() > 1) add_terms(totals, terms, segment.start + 1, segment.end);
    } else {
#pragma unroll 1
      for (u32 at = segment.start + 1; at < segment.end; ++at)
        add_term(totals, terms, sorted.position_at(at));
    }
    write(totals, first_row, segment.length(), word);
  }

#pragma unroll 1
  for (int level = is_early; __syncthreads_or(longest > 2 * items_per_slot(level)); ++level) {
#pragma unroll 1
    for (u32 task = threadIdx.x; task < tasks_on(level); task += tile.width) {
      const Item key = key_for(level, task);
      reduce_long(level, task, key, segment_for(key));
    }
  }
}
