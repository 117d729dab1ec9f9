// What a reduction adds to a vector of points: cheap ends for peeled rows, and a way to save registers between passes.
#pragma once
#include "device/vector.cuh"

// Index is signed, since the first vector of a peeled row may start before the row does.
template <class Body, int AXES, int RANK, class Index, class Modes>
struct RowVector : PointVector<Body, AXES, RANK, Index, Modes> {
  using Points = PointVector<Body, AXES, RANK, Index, Modes>;
  static constexpr int WIDTH = Modes::WIDTH;
  static constexpr u32 WHOLE = (1 << WIDTH) - 1;
  template <int I> using In = TypeAt<I, typename Body::Inputs>;

  u32 mask;  // if PEELED, bit i says whether point i exists; a fold tests that with fewer instructions than `has`

  DEV bool exists(int i) const { return Modes::PEELED ? mask >> i & 1 : this->has(i); }

  template <int I> DEV In<I>* first() const {
    return this->template address<In<I>, CONTIGUOUS>(this->operands->input(I));
  }

  // Moves the vector back to an aligned address of the first CONTIGUOUS input.
  template <int I = 0> DEV void peel() {
    if constexpr (Modes::at(I) != CONTIGUOUS) {
      peel<I + 1>();
    } else {
      const Index along = this->coordinates[AXES - 1];
      this->coordinates[AXES - 1] = 0;  // so that the vectors of a row share the work
      this->coordinates[AXES - 1] = along - Index(u32(u64(first<I>())) / sizeof(In<I>) % WIDTH);
    }
  }

  // Drops the points that lie outside the row.
  DEV void clip(Index length) {
    const Index start = this->coordinates[AXES - 1];
    this->skipped = greatest<Index>(-start, 0);
    this->count = least<Index>(greatest<Index>(length - start, 0), this->count);
    mask = WHOLE << this->skipped & WHOLE >> WIDTH - this->count;
  }

  // Loads the inputs whose bits are set, and keeps the others.
  template <u32 WANTED = ~0u> DEV void load() {
    auto kept = this->inputs;
    Points::load();
    static_for<Body::Inputs::COUNT>([&](auto index) {
      if constexpr (!(WANTED >> index & 1)) get<index>(this->inputs) = get<index>(kept);
      else if constexpr (Modes::PEELED && Modes::at(index) == CONTIGUOUS) load_with_edges<index>();
    });
  }

  // Reads a partial vector whole too, which nothing has to wait for, unless it reaches past the tensor's end.
  template <int I> DEV void load_with_edges() {
    using Fragment = Packed<In<I>, WIDTH>;
    const In<I>* source = first<I>();
    const bool overhangs = mask != WHOLE && source + WIDTH > this->operands->input(I).template end<In<I>, Index>();
    Fragment& fragment = get<I>(this->inputs) = {};
    if (mask && !overhangs) fragment = *reinterpret_cast<const Fragment*>(source);
    if (mask && overhangs)  // at most once in a tensor, so the loop stays rolled, and shifts the elements in
#pragma unroll 1
      for (int i = WIDTH - 1; i >= 0; --i) {
        const In<I> element = exists(i) ? source[i] : In<I>{};
        fragment = Fragment::of([&](int j) { return j ? fragment.at(j - 1) : element; });
      }
  }

  // Calls apply(point) at the first point alone, and stores what it writes.
  template <class Apply> DEV void finish_first(Apply apply) const {
    auto at = this->point(0);
    apply(at);
    static_for<Body::Outputs::COUNT>([&](auto index) {
      using T = TypeAt<index, typename Body::Outputs>;
      if (at.written[index])
        *this->template address<T, BROADCAST>(this->operands->output(index)) = narrow<T>(get<index>(at.results));
    });
  }

  // Returns 0, which seems to depend on these inputs at the first POINTS. So ptxas cannot move their loads into a branch
  // that tests it: it does not know that blockIdx.y is 0.
  template <u32 WANTED, int POINTS> DEV int zero_after() const {
    u32 all = 0;
    static_for<Body::Inputs::COUNT>([&](auto index) {
      if constexpr (WANTED >> index & 1)
#pragma unroll
        for (int i = 0; i < POINTS; ++i) all |= u32(bits_of(get<index>(this->inputs).at(i)));
    });
    return all & blockIdx.y;
  }

  // Makes the compiler recompute what it derived from a word, which would take many more registers to keep.
  // ptxas sees through an empty asm, but does not know that blockIdx.y is 0.
  static DEV void forget_word(u32& word) { asm volatile("add.u32 %0, %0, %1;" : "+r"(word) : "r"(blockIdx.y)); }

  DEV void forget_inputs() {
    static_for<Body::Inputs::COUNT>([&](auto index) {
      constexpr bool IS_PACKED = Packed<In<index>, WIDTH>::PER_WORD > 1;
      if constexpr (IS_PACKED && Modes::at(index) == CONTIGUOUS && (Body::FOLDED_INPUTS >> index & 1))
#pragma unroll
        for (u32& word : get<index>(this->inputs).words) forget_word(word);
    });
    static_for<Modes::Loads::COUNT>([&](auto number) {
      using Gathered = Packed<typename TypeAt<number, typename Modes::Loads>::T, WIDTH>;
      if constexpr (Modes::Loads::COUNT <= 2 && Gathered::PER_WORD > 1 && Points::template is_gathered<number>() &&
                    (Body::EARLY_LOADS >> number % 32 & 1))
#pragma unroll
        for (u32& word : get<number>(this->gathered).words) forget_word(word);
    });
  }
};
