// What the Decoders of mixed_input.cuh are made of. They read shared memory, in the layout of staged_patch.py, and each
// covers one line over a span of K. Beside DecoderBase and tabulate(), they have:
//
//   CODE_BYTES, BOX_BYTES, WORD_BYTES           a line's codes in a stage, the width of TMA's box, and of its elements
//   RECORD_BYTES, PANEL_BYTES                   what is copied once a span, for a line and for a warpgroup
//   copy(p, line, k, record, panels, own line)  starts those copies; a quad's lanes share the work
//   decode<K_BLOCK>(p, line, k, stage, tables, pairs)  gives this lane's eight pairs of one of the span's k-blocks
//
// One that HAS_SHORTCUT also has decode_usual(), which gives the same throughout a span if is_usual().
#pragma once
#include "kernels/gemm/quantised/decoder.cuh"

template <int BYTES> DEV void copy_and_prefetch(u32 target, u64 source) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
  else
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(target), "l"(source), "n"(BYTES)
                 : "memory");
}

// A quad copies consecutive bytes. cp.async moves no less than a word, so if they are less well aligned, it takes the
// words that hold them, and they land `misalignment()` bytes after the target.
template <int ALIGNED, int BYTES> DEV void copy_run(u32 target, const void* first) {
  constexpr int SIZE = greatest(ALIGNED, 4), PIECES = ceil_div(BYTES + SIZE - ALIGNED, SIZE);
#pragma unroll
  for (int done = 0; done < PIECES; done += 4) {
    const u32 byte = (done + threadIdx.x % 4) * SIZE;
    const u64 source = ALIGNED < 4 ? u64(first) + least<u32>(byte, BYTES - 1) & ~3ull : u64(first) + byte;
    if (done + 4 <= PIECES || byte < PIECES * SIZE) copy_and_prefetch<SIZE>(target + byte, source);
  }
}

// Returns that of the run which starts so many bytes behind an element.
DEV u32 misalignment(const void* element, int behind) { return (u32(u64(element)) - behind) % 4; }

// The quads of a warpgroup's LINES copy a panel together, and pad its rows to an odd number of vectors.
template <int ROWS, int VECTORS, i64 STRIDE, int LINES>
DEV void copy_panel(u32 target, const void* first, u32 bytes_left, u32 line) {
#pragma unroll
  for (int done = 0; done < ROWS * VECTORS; done += 4 * LINES) {
    const u32 number = done + 4 * line + threadIdx.x % 4, row = number / VECTORS, byte = number % VECTORS * 16;
    if ((done + 4 * LINES <= ROWS * VECTORS || row < ROWS) && byte < bytes_left)
      copy_and_prefetch<16>(target + row * (VECTORS | 1) * 16 + byte, u64(first) + row * STRIDE + byte);
  }
}

// Returns one word of an aligned read of BYTES. The compiler shares the read among its words.
template <int BYTES, int WORD> DEV u32 read_word(const u8* source) {
  if constexpr (BYTES < 4) {
    return *reinterpret_cast<const Bits<Vector<u8, BYTES>>*>(source);
  } else {
    const auto whole = *reinterpret_cast<const Vector<u32, BYTES / 4>*>(source);
    return whole.at[WORD];
  }
}

// Where a line finds its share of a stage, whose boxes of codes have LINES lines.
template <int LINES> struct StagedLine {
  const u8* boxes;
  u32 line;  // which is the number of its quad, modulo 8
  const u8 *record, *panels;

  // Returns the address of the line's codes at BYTE + further. A box's swizzle is as wide as its rows.
  template <int BOX_BYTES, int BYTE> DEV const u8* code(u32 further) const {
    const u32 swizzle = threadIdx.x / 4 % 8 * BOX_BYTES / 128 * 16;
    return boxes + (BYTE / BOX_BYTES * LINES + line) * BOX_BYTES + (swizzle ^ BYTE % BOX_BYTES + further);
  }
};
