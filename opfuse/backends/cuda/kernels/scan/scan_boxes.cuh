// kernel.scan of any layout, through shared memory. A block's tile is a box of the domain, whose last axis is the
// scanned one. Its inputs are copied in as they are stored, in aligned pieces of 16 bytes, and its results are copied
// out likewise. In between, threads walk down the tile's columns an element at a time. So neither the alignment of
// the rows nor the order of an operand's axes decides how wide an access to global memory is.
#pragma once
#include "device/ampere.cuh"
#include "device/hopper.cuh"
#include "kernels/scan/look_back.cuh"
#include "device/vector.cuh"

// How an operand passes through shared memory. Its part of a tile is some runs of consecutive addresses, and a run
// spans the axes in the bit mask RUN. An operand that the region gathers from is not STAGED.
template <bool STAGED_, u32 RUN_ = 0, int DOWN_ = 0, bool ALIGNED_ = false, int OWNER_ = 0, bool SHIFTED_ = false,
          int PITCH_ = 0>
struct Staging {
  static constexpr bool STAGED = STAGED_;
  static constexpr u32 RUN = RUN_;
  static constexpr int DOWN = DOWN_;         // the longest of the other axes
  static constexpr bool ALIGNED = ALIGNED_;  // every run is whole pieces
  static constexpr int OWNER = OWNER_;       // the operand whose buffer it uses: a result may replace an input
  static constexpr int PITCH = PITCH_;       // along the scanned axis, in shared memory; 0 if it is not a constant
  static constexpr bool SHIFTED = SHIFTED_;  // its pieces are aligned in global memory, but not in that buffer
};

template <int AXES> struct TileBuffer {
#include "kernels/scan/boxes.py:TileBuffer"
};

enum class Carry { NONE, CHAIN, TREE };  // how a tile learns the totals of those above it

// Neighbouring tiles share some columns along the axis OVERLAPS, unless it is -1: see `copy_out`. COLUMNS is the power
// of two that covers a tile's columns, for the tree. ROWS is the length of the scan if that is tiny, and otherwise 0.
template <class Body, int AXES, int RANK, class Index, class Stagings, int OVERLAPS, int RESIDENT, Carry CARRY,
          int COLUMNS, int ROWS>
struct ScanBoxes {
  static constexpr int THREADS = 256, BLOCKS_PER_SM = RESIDENT, LAST = AXES - 1, PIECE = 16, SECTOR = 32;
  static constexpr int INPUTS = Body::Inputs::COUNT, OPERANDS = Stagings::COUNT, BATCH = OPERANDS > 3 ? 4 : 8;
  static constexpr int SHARED_BYTES = 0;  // and the host adds the operands' buffers
  using Offset = Signed<Index>;
  using Fold = typename Body::Fold;
  using T = Compute<typename Body::Sum>;
  using Tree = TreeLookBack<Fold, T, (COLUMNS > 1 ? THREADS : 32), COLUMNS, 4>;
  using Base = StridedPoint<Body, AXES, RANK, Offset, Offset>;
  template <int I> using Stage = TypeAt<I, Stagings>;
  template <int I>
  using Element =
      TypeAt<(I < INPUTS ? I : I - INPUTS), Either<(I < INPUTS), typename Body::Inputs, typename Body::Outputs>>;

  // Whether a chunk sums its terms apart from those before it, in which small ones would be lost. 16-bit results hide
  // that.
  static constexpr bool SUMS_APART = is_float<T> && !(OPERANDS == INPUTS + 1 && is_half<Element<INPUTS>>);

  struct Params {
#include "kernels/scan/boxes.py:BoxParams"
  };

  struct Shared {
    T totals[2][THREADS];
    typename Tree::Shared tree;
    u32 epoch;
  };

  static DEV int buffers_address() {
    extern __shared__ __align__(16) u8 tile_buffers[];
    return shared_address(tile_buffers);
  }
  template <class Whole> static DEV Whole& in_shared(u32 address) {
    return *static_cast<Whole*>(__cvta_shared_to_generic(address));
  }

  // Consecutive blocks take the same rows of consecutive strips, so that memory is read in order.
  struct Tile {
    u32 strip, number;
    Offset corner[AXES];
    int extents[AXES];

    DEV Tile(const Params& p, u32 block) : number(block) {
      strip = divide(number, p.strips);
      unravel<0, LAST>(strip, p.grid, corner);
      corner[LAST] = number;
#pragma unroll
      for (int axis = 0; axis < AXES; ++axis) {
        corner[axis] *= Offset(axis == OVERLAPS ? p.step : p.tile[axis].size);
        extents[axis] = int(least<Offset>(p.tile[axis].size, Offset(p.sizes[axis]) - corner[axis]));
      }
    }
  };

  // The runs of operand I in a tile. Each lies in shared memory at its global address modulo PIECE. Offsets are bytes.
  template <int I> struct Runs {
    static constexpr int SIZE = sizeof(Element<I>), DOWN = Stage<I>::DOWN;
    static constexpr u32 ACROSS = ~Stage<I>::RUN & (1u << AXES) - 1;
    const Params& p;
    const Tile& tile;
    u8* global;        // the first run's lowest address
    int shared;        // the same
    int origin;        // where the tile's corner is in shared memory
    int bytes = SIZE;  // in a run

    DEV Runs(const Params& p, const Tile& tile) : p(p), tile(tile) {
      int below = 0;
#pragma unroll
      for (int axis = 0; axis < AXES; ++axis) {
        const int span = ACROSS >> axis & 1 ? 0 : (tile.extents[axis] - 1) * int(p.buffers[I].pitches[axis]);
        bytes += abs(span), below += greatest(-span, 0);
      }
      global = reinterpret_cast<u8*>(p.operands.all[I].template address<Element<I>, Offset>(tile.corner)) - below;
      if constexpr (Stage<I>::OWNER != I) origin = Runs<Stage<I>::OWNER>(p, tile).origin;
      else origin = buffers_address() + int(p.buffers[I].start) + misalignment(u64(global)) + below;
      shared = origin - below;
    }

    static DEV int misalignment(u32 address) { return Stage<I>::ALIGNED ? 0 : address % PIECE; }

    // Returns the 16 bytes at that address in shared memory.
    static DEV Vector<u32, 4> piece_at(int shared) {
      using Piece = Vector<u32, 4>;
      if constexpr (!Stage<I>::SHIFTED) return in_shared<Piece>(shared);
      const Piece pair[] = {in_shared<Piece>(shared & -PIECE), in_shared<Piece>(shared + PIECE - 1 & -PIECE)};
      u32 words[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) words[i] = pair[i / 4].at[i % 4];
#pragma unroll
      for (int distance = 2; 4 * distance >= greatest(SIZE, 4); distance /= 2)  // a barrel shifter
#pragma unroll
        for (int i = 0; i < 4 + distance; ++i) words[i] = shared & 4 * distance ? words[i + distance] : words[i];
      Piece piece;
#pragma unroll
      for (int i = 0; i < 4; ++i) piece.at[i] = __funnelshift_r(words[i], words[i + 1], SIZE < 4 ? 8 * shared : 0);
      return piece;
    }

    // Shares out `units` jobs in each run among the threads. locate(unit, address, from) returns whether there is
    // such a job, and sets its offset in the run. visit(global, shared, from) does it. Runs that are `period` apart
    // along the axis DOWN have the same misalignment, so a thread locates one job for many of them.
    template <class Size, class Locate, class Visit>
    DEV void for_each(Size units, const Divisor& period, Locate locate, Visit visit) const {
      const TileBuffer<AXES>& buffer = p.buffers[I];
      const i64* strides = p.operands.all[I].strides;
      u32 jobs = (ACROSS ? u32(period.size) : 1) * u32(size_of(units));
#pragma unroll
      for (int axis = 0; axis < AXES; ++axis)
        if (ACROSS >> axis & 1 && axis != DOWN) jobs *= u32(p.tile[axis].size);
#pragma unroll(ACROSS ? 1 : 4)
      for (u32 job = threadIdx.x; job < jobs; job += THREADS) {
        u32 left = job;
        const int unit = ACROSS ? divide(left, units) : job;
        int first = 0, place = shared, from;
        Offset offset = 0;
        bool exists = true;
#pragma unroll
        for (int axis = LAST; axis >= 0; --axis) {
          if (!(ACROSS >> axis & 1)) continue;
          const int at = !(ACROSS & (1u << axis) - 1) ? left : divide(left, axis == DOWN ? period : p.tile[axis]);
          exists &= at < tile.extents[axis], first = axis == DOWN ? at : first;
          offset += at * Offset(strides[axis]), place += at * int(buffer.pitches[axis]);
        }
        u8* address = global + i64(offset) * SIZE;
        if (!(exists & locate(unit, u32(u64(address)), from))) continue;
        address += from, place += from;
        if constexpr (!ACROSS) {
          visit(address, place, from);
        } else {
          const int pitch = int(period.size) * int(buffer.pitches[DOWN]);
          const i64 stride = period.size * strides[DOWN] * SIZE;
#pragma unroll 1
          for (int run = first; run < tile.extents[DOWN]; run += int(period.size), address += stride, place += pitch)
            visit(address, place, from);
        }
      }
    }

    static DEV i64 size_of(i64 size) { return size; }
    static DEV i64 size_of(const Divisor& divisor) { return divisor.size; }

    // Visits each aligned piece that holds a part of a run.
    template <class Visit> DEV void for_each_piece(Visit visit) const {
      const auto locate = [&](int piece, u32 address, int& from) {
        return (from = piece * PIECE - misalignment(address)) < bytes;
      };
      for_each(p.buffers[I].pieces, p.buffers[I].period, locate, visit);
    }

    // Many short runs take longer to ask for than that saves. But if the blocks go through the operand in order, each
    // can prefetch an equal share of it.
    DEV void prefetch(u32 block) const {
      if constexpr (IS_HOPPER && !ACROSS) {
        if (const int shift = misalignment(u64(global)), whole = shift + bytes & -PIECE; threadIdx.x == 0 && whole)
          bulk_prefetch(global - shift, whole);
      } else if constexpr (IS_HOPPER) {
        if (const i64 share = p.buffers[I].share; threadIdx.x == 0 && share)
          bulk_prefetch(reinterpret_cast<u8*>(u64(p.operands.all[I].data) + share * block & -PIECE), u32(share));
      }
    }

    // A run's last piece is copied whole, unless it may pass the tensor's end.
    DEV void copy_in() const {
      bool is_last = false;
      if constexpr (!Stage<I>::ALIGNED) {
        Offset room = 0;
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis) {
          const Offset stride = p.operands.all[I].strides[axis];
          room += stride < 0 ? -stride * tile.corner[axis]
                             : stride * (Offset(p.sizes[axis]) - tile.corner[axis] - tile.extents[axis]);
        }
        is_last = room < PIECE / SIZE;
      }
      if (is_last)
        for_each_piece(
            [&](u8* global, int shared, int from) { copy_async(shared, global, least(bytes - from, PIECE)); });
      else for_each_piece([](u8* global, int shared, int) { copy_async(shared, global, PIECE); });
    }

    // A store to a part of a sector costs as much as several whole ones. So where tiles overlap, each stores the
    // sectors that start in its own part of a run. Other ends of runs are stored an element at a time.
    DEV void copy_out() const {
      constexpr bool MEETS = OVERLAPS >= 0 && !(ACROSS >> greatest(OVERLAPS, 0) & 1);
      constexpr int AXIS = greatest(OVERLAPS, 0), UNIT = MEETS ? SECTOR : Stage<I>::ALIGNED ? PIECE : SECTOR;
      const bool has_head = !MEETS || tile.corner[AXIS] == 0;
      const bool has_tail = !MEETS || tile.corner[AXIS] + tile.extents[AXIS] == Offset(p.sizes[AXIS]);
      const int own = has_tail ? bytes - (UNIT - SIZE) : int(p.step) * int(p.buffers[I].pitches[AXIS]);
      const auto locate_piece = [&](int piece, u32 address, int& from) {
        const int head = -address % UNIT;
        from = head + piece * PIECE;
        return head + piece * PIECE / UNIT * UNIT < own;
      };
      const Divisor& period = p.buffers[I].period;
      for_each(p.buffers[I].pieces, period, locate_piece,
               [](u8* global, int shared, int) { store_whole(global, piece_at(shared)); });
      if ((Stage<I>::ALIGNED && !MEETS) || !(has_head || has_tail)) return;
      using Stored = Bits<Element<I>>;
      const auto locate_element = [&](int element, u32 address, int& from) {
        const int head = -address % UNIT, tail = head + greatest(bytes - head & -UNIT, 0);
        const bool is_head = element < UNIT / SIZE;
        from = element * SIZE + (is_head ? 0 : tail - UNIT);
        return is_head ? has_head && from < least(head, bytes) : has_tail && from < bytes;
      };
      for_each(i64(2 * UNIT / SIZE), period, locate_element,
               [](u8* global, int shared, int) { *reinterpret_cast<Stored*>(global) = in_shared<Stored>(shared); });
    }
  };

  template <int FIRST, int END, class Visit> static DEV void for_each_staged(Visit visit) {
    static_for<END, FIRST>([&](auto i) {
      if constexpr (Stage<i>::STAGED) visit(i);
    });
  }

  struct Point : Base {
    int places[OPERANDS];  // in shared memory

    template <int I> DEV auto read() { return widen(in_shared<Element<I>>(places[I])); }

    DEV void store() {
      static_for<OPERANDS, INPUTS>([&](auto i) {
        in_shared<Element<i>>(places[Stage<i>::OWNER]) = narrow<Element<i>>(get<i - INPUTS>(this->results));
      });
    }
  };

  // One thread's rows of one column.
  struct Chunk {
    const Params& p;
    Point next;
    int rows;

    DEV Chunk(const Params& p, const Tile& tile, u32 column, u32 number) : p(p), next{{&p.operands}} {
      int at[AXES];
      unravel<0, LAST>(column, p.tile, at);
      at[LAST] = number * int(p.chunk_rows);
      rows = least(int(p.chunk_rows), tile.extents[LAST] - at[LAST]);
#pragma unroll
      for (int axis = 0; axis < AXES; ++axis) {
        next.coordinates[axis] = tile.corner[axis] + at[axis];
        if (at[axis] >= tile.extents[axis]) rows = 0;
      }
      for_each_staged<0, OPERANDS>([&](auto i) {
        next.places[i] = Runs<i>(p, tile).origin;
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis) next.places[i] += at[axis] * int(p.buffers[i].pitches[axis]);
      });
    }

    template <int COUNT, class Visit> DEV void take(Visit visit) {
      Point points[COUNT];
#pragma unroll
      for (int row = 0; row < COUNT; ++row) {
        points[row] = next;
        ++next.coordinates[LAST];
        for_each_staged<0, OPERANDS>(
            [&](auto i) { next.places[i] += Stage<i>::PITCH ? Stage<i>::PITCH : int(p.buffers[i].pitches[LAST]); });
      }
      rows -= COUNT;
      visit(points);
    }

    // Calls visit(points) on all the rows in order, several at a time, since a load cannot pass the store before it.
    template <class Visit> DEV void walk(Visit visit) {
      if constexpr (ROWS > 0) {
        if (rows > 0) take<ROWS>(visit);
        return;
      }
#pragma unroll 1
      while (rows >= BATCH) take<BATCH>(visit);
#pragma unroll 1
      while (rows >= 2) take<2>(visit);
      if (rows > 0) take<1>(visit);
    }

    DEV T total() const {
      T total = Fold::template identity<T>();
      Chunk(*this).walk([&](auto& points) {
#pragma unroll
        for (Point& at : points) total = Fold::combine(total, Body::term(at));
      });
      return total;
    }

    DEV void scan(T before) {
      T total = SUMS_APART ? Fold::template identity<T>() : before;
      walk([&](auto& points) {
#pragma unroll
        for (Point& at : points) {
          const T earlier = total;
          total = Fold::combine(total, Body::term(at));
          const T prefix = Body::EXCLUSIVE ? earlier : total;
          Body::apply(at, SUMS_APART ? Fold::combine(before, prefix) : prefix);
        }
#pragma unroll
        for (Point& at : points) at.store();
      });
    }
  };

  // Returns the aggregate of all that comes before this thread's chunk, given that of the chunk itself.
  static DEV T prefix_of(const Params& p, Shared& shared, const Tile& tile, u32 column, T through) {
    const u32 columns = u32(p.columns.size), threads = columns * u32(p.chunks);
    int side = 0;
    for (u32 distance = columns;; distance *= 2, side ^= 1) {
      shared.totals[side][threadIdx.x] = through;
      __syncthreads();
      if (distance >= threads) break;
      if (threadIdx.x >= distance) through = Fold::combine(shared.totals[side][threadIdx.x - distance], through);
    }
    const T in_tile =
        threadIdx.x >= columns ? shared.totals[side][threadIdx.x - columns] : Fold::template identity<T>();
    if constexpr (CARRY == Carry::NONE) return in_tile;

    T carry = threadIdx.x < columns ? shared.totals[side][threads - columns + threadIdx.x] : T();
    if constexpr (CARRY == Carry::CHAIN) {
      if (threadIdx.x < columns)
        carry = T(chained_prefix<Fold>(Status<Total<T>>::all(p.tile_status)[i64(tile.strip) * columns + column],
                                       tile.number, Total<T>(carry), shared.epoch));
    } else if (COLUMNS > 1 || threadIdx.x < 32) {
      carry = Tree(p.tile_status, tile.strip, p.statuses, columns)
                  .exclusive_prefix(tile.number, u32(p.grid[LAST].size), carry, shared.epoch, shared.tree);
    }
    if (threadIdx.x < columns) shared.totals[!side][threadIdx.x] = carry;
    __syncthreads();
    return Fold::combine(shared.totals[!side][column], in_tile);
  }

  // Finds the tile again, so that nothing of it holds registers during the look-back.
  static DEV Tile tile_anew(const Params& p) {
    u32 block = blockIdx.x;
    forget(block);
    return Tile(p, block);
  }

  static DEV void run(const Params& p) {
    __shared__ Shared shared;
    const Tile tile(p, blockIdx.x);
    prefetch_params(p);
    wait_for_previous_kernel();
    if constexpr (CARRY == Carry::TREE)
      Tree(p.tile_status, tile.strip, p.statuses, u32(p.columns.size)).prefetch(tile.number, u32(p.grid[LAST].size));
    // If the first tiles all loaded at once, they would all finish together, and memory would idle while they scan.
    if (blockIdx.x < p.first_wave) {
      if (threadIdx.x == 0)
        for (const i64 until = clock64() + blockIdx.x * p.stagger; clock64() < until;) {
        }
      __syncthreads();
    }
    for_each_staged<0, INPUTS>([&](auto i) { Runs<i>(p, tile).copy_in(); });
    if (const u32 later = blockIdx.x + u32(p.prefetch_distance);
        p.prefetch_distance && later < gridDim.x && later >= p.first_wave) {
      const Tile ahead(p, later);
      for_each_staged<0, INPUTS>([&](auto i) { Runs<i>(p, ahead).prefetch(later); });
    }
    if (CARRY != Carry::NONE && threadIdx.x == 0)
      shared.epoch = acquire_epoch(p.tile_status, CARRY == Carry::CHAIN ? u32(p.grid[LAST].size) : 1);
    wait_for_all_copies();
    __syncthreads();

    if (CARRY != Carry::NONE || p.chunks > 1) {
      u32 number = threadIdx.x;
      const u32 column = divide(number, p.columns);
      const T before = prefix_of(p, shared, tile, column, Chunk(p, tile, column, number).total());
      Chunk(p, tile_anew(p), column, number).scan(before);
    } else {
#pragma unroll 1
      for (u32 column = threadIdx.x; column < u32(p.columns.size); column += THREADS)
        Chunk(p, tile, column, 0).scan(Fold::template identity<T>());
    }
    __syncthreads();
    const Tile done = tile_anew(p);
    for_each_staged<INPUTS, OPERANDS>([&](auto i) { Runs<i>(p, done).copy_out(); });
  }
};
