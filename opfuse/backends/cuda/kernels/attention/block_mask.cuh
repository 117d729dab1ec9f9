// The table of a kernel.block_mask: the kernel that fills it, and how attention looks blocks up in it.
// A cell of CELL queries by CELL keys has two bits, MAY_SEE and MAY_HIDE, and a word has the cells of WORD_KEYS keys.
#pragma once
#include "kernels/attention/regions.cuh"

constexpr int CELL = 32, WORD_CELLS = 16, WORD_KEYS = CELL * WORD_CELLS;
constexpr u32 EACH_CELL = 0x55555555;

// Returns the bits of a word that describe the keys from `first` to `last`, of which it must have some.
DEV u32 cells_between(int word, int first, int last) {
  const int low = greatest(first / CELL - word * WORD_CELLS, 0);
  const int high = least(last / CELL - word * WORD_CELLS, WORD_CELLS - 1);
  return ~0u << 2 * low & ~0u >> 2 * (WORD_CELLS - 1 - high);
}

// Calls `visit(word, bits)` for each word of the table that these queries and keys touch, with other keys' bits clear.
template <class Visit> DEV void visit_words(const Operand<4>& table, QueryBox box, int first, int last, Visit visit) {
  if (table.strides[HEAD_AXIS] == 0) box.last_head = box.first_head;
  if (table.strides[QUERY] == 0) box.last_query = box.first_query;
#pragma unroll 1
  for (int head = box.first_head; head <= box.last_head; ++head)
#pragma unroll 1
    for (int row = u32(box.first_query) / CELL; row <= u32(box.last_query) / CELL; ++row) {
      const u32* words = table.address<u32>({box.batch, head, row});
      const int last_word = u32(last) / WORD_KEYS;
#pragma unroll 1
      for (int word = u32(first) / WORD_KEYS; word <= last_word; word += 4) {
        u32 bits[4];  // their loads are in flight together
#pragma unroll
        for (int i = 0; i < 4; ++i) bits[i] = words[least(word + i, last_word)];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (word + i <= last_word) visit(word + i, bits[i] & cells_between(word + i, first, last));
      }
    }
}

// Returns what the mask may do to these queries and an inclusive range of keys: MAY_SEE, MAY_HIDE, or both.
template <class Spec, class Problem> DEV u32 classify(const Problem& p, const QueryBox& box, int first, int last) {
  if constexpr (!Spec::BLOCK_MASK) return bound_mask<Spec>(p, box, first, last);
  u32 cells = 0;
  visit_words(p.block_mask, box, first, last, [&](int, u32 bits) { cells |= bits; });
  return (cells & MAY_SEE * EACH_CELL ? MAY_SEE : 0) | (cells & MAY_HIDE * EACH_CELL ? MAY_HIDE : 0);
}

// Returns a part of `keys` outside which the mask hides every key from these queries. Its start counts from that of
// `keys`. It is tight to about GRAIN keys.
template <class Spec, int GRAIN = CELL, class Problem, class Span>
DEV Span key_range(const Problem& p, const QueryBox& box, Span keys) {
  const int last = keys.start + keys.length - 1;
  int first = keys.length, end = 0;
  if (keys.length == 0) return {0, 0};
  if constexpr (Spec::BLOCK_MASK) {
    visit_words(p.block_mask, box, keys.start, last, [&](int word, u32 bits) {
      if ((bits &= MAY_SEE * EACH_CELL) == 0) return;
      first = least(first, word * WORD_KEYS + (__ffs(bits) - 1) / 2 * CELL - keys.start);
      end = greatest(end, word * WORD_KEYS + (33 - __clz(bits)) / 2 * CELL - keys.start);
    });
  } else {  // bisects for the longest hidden prefix and suffix
    const u32 grains = ceil_div<u32>(keys.length, GRAIN);
    u32 before = 0, after = 0;
#pragma unroll 1
    for (u32 step = 1u << (31 - __clz(grains)); step; step /= 2) {
      const int prefix = least(before + step, grains) * GRAIN, rest = (grains - least(after + step, grains)) * GRAIN;
      if (!(bound_mask<Spec>(p, box, keys.start, least(keys.start + prefix - 1, last)) & MAY_SEE)) before += step;
      if (!(bound_mask<Spec>(p, box, keys.start + rest, last) & MAY_SEE)) after += step;
    }
    first = least(before, grains) * GRAIN, end = (grains - least(after, grains)) * GRAIN;
  }
  first = greatest(first, 0), end = least(end, keys.length);
  return first < end ? Span{first, end - first} : Span{0, 0};
}

// A warp fills one word. Unless the mask's bounds settle it, the warp evaluates the mask at every point, with a lane
// for each key of a cell. It passes over a query that the mask cannot tell from the one before, as within a document.
template <class Spec, bool EMPTY_ONLY> struct BlockMask {
  static constexpr int THREADS = 128, BLOCKS_PER_SM = 6;

  struct Params {
#include "kernels/attention/block_mask.py:BlockMaskParams"
  };

  static DEV void run(const Params& p) {
    i64 place[4];  // batch, head, row of cells, word
    unravel<0, 4>(u32(blockIdx.x * (THREADS / 32) + threadIdx.x / 32), p.table.sizes, place);
    const int batch = place[BATCH], head = place[HEAD_AXIS], top = place[QUERY] * CELL, first = place[KEY] * WORD_KEYS;
    const int bottom = least(top + CELL, int(p.queries)) - 1, last = least(first + WORD_KEYS, int(p.keys)) - 1;
    wait_for_previous_kernel();
    if (batch >= p.table.sizes[BATCH]) return;
    const bool is_needed = bottom - first >= p.nearest && top - last <= p.farthest;
    u32 bits = is_needed ? bound_mask<Spec>(p, {batch, head, head, top, bottom}, first, last) * EACH_CELL : 0;
    const u32 cells = cells_between(place[KEY], first, last);
    const u32 assumed = ~cells | (EMPTY_ONLY && is_needed ? MAY_HIDE * EACH_CELL : 0);
    if (bits == ~0u) {
      const int lane = threadIdx.x % 32;
      bool is_new = lane == 0;
      ScorePoint<Spec> own(p, {batch, head, least(top + lane, bottom), first});
      Spec::query_values(own, [&](auto value) { is_new |= shuffle_up(bits_of(value), 1) != bits_of(value); });
      bits = 0;
#pragma unroll 1
      for (u32 rows = __ballot_sync(ALL_LANES, is_new); rows && (bits | assumed) != ~0u; rows &= rows - 1) {
        u32 seen = 0;
#pragma unroll
        for (int cell = 0; cell < WORD_CELLS; ++cell) {
          ScorePoint<Spec> at(p, {batch, head, top + __ffs(rows) - 1, least(first + cell * CELL + lane, last)});
          if (Spec::mask(at)) seen |= 1u << 2 * cell;
        }
        bits |= __reduce_or_sync(ALL_LANES, seen * MAY_SEE | (~seen & EACH_CELL) * MAY_HIDE);
      }
    }
    if (threadIdx.x % 32 == 0) *p.table.template address<u32>(place) = (bits | assumed) & cells;
  }
};
