// The inner loop of every product: a few rows against up to four strips, with the sums in registers.
//
// Order of summation: each output is one lane, starts at +0 and takes the steps of formats.h in one unbroken
// chain along K. The shape of a tile only decides which chains run side by side.

// Six rows by four registers, or by two, fills the register file and covers the latency of two FMA units.
constexpr int kTileRows = std::min(6, kAccumulators / kRegs);

template <class F>
constexpr int strips_at_once(int rows) {
  // Of 16 registers, three rows would leave none for an integer product before it is added.
  if (F::kDepth > 2 && kAccumulators == 12 && rows == 3) return 1;
  const int fit = kAccumulators / (rows * kRegs);
  return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

// A range of memory to fetch while computing: `lines` of it every kBurstSteps steps. Spread any less evenly,
// the fetches fill the queue of cache misses, and the tile's own loads wait behind them.
constexpr int kBurstSteps = 4;
struct Prefetch {
  const Line *next = nullptr, *end = nullptr;
  int lines = 0;

  INLINE void burst() {
    if (next >= end) return;
    for (int i = 0; i < lines; i++) __builtin_prefetch(next + i, 0, 2);
    next += lines;
  }
};

// The right side of a tile. K may be split into runs that lie apart, as the pages of a sequence do.
struct Strips {
  const Line* starts[kBlockPages][kPanelStrips];  // [run][strip]
  int count, runs, steps;
};

using Panel = float (*)[kPanel];

// done(r, c, sum) follows each product.
template <class F, int kRows, int kColumns, class Done>
INLINE void tile_pass(Reg (&sums)[kRows][kColumns], const typename F::Operand* const* rows,
                      const Line* const* strips, int64_t step, int pass, const Done& done) {
  const auto left_of = [&](int r) __attribute__((always_inline)) {
    return F::left(rows[r] + step * F::kDepth, pass);
  };
  const auto right_of = [&](int c) __attribute__((always_inline)) {
    return F::right(strips[c / kRegs][step * kStepLines<F>].words + c % kRegs * kLanes, pass);
  };
  // It must not capture the sums, which GCC would then keep in memory.
  const auto accumulate = [&](Reg left, Reg right, Reg sum, int r, int c) __attribute__((always_inline)) {
    sum = F::add(left, right, sum, pass);
    // Left alone, GCC gathers the products of both passes before adding any, and spills the sums.
    if constexpr (F::kDepth == 2 || F::kPasses > 1) hide(sum);
    done(r, c, sum);
    return sum;
  };
  // Whichever side is shorter stays in registers, and the other streams through one.
  if constexpr (kRows < kColumns) {
    Reg left[kRows];
    UNROLL for (int r = 0; r < kRows; r++) left[r] = left_of(r);
    UNROLL for (int c = 0; c < kColumns; c++) {
      const Reg right = right_of(c);
      UNROLL for (int r = 0; r < kRows; r++) sums[r][c] = accumulate(left[r], right, sums[r][c], r, c);
    }
  } else {
    Reg right[kColumns];
    UNROLL for (int c = 0; c < kColumns; c++) right[c] = right_of(c);
    UNROLL for (int r = 0; r < kRows; r++) {
      const Reg left = left_of(r);
      UNROLL for (int c = 0; c < kColumns; c++) sums[r][c] = accumulate(left, right[c], sums[r][c], r, c);
    }
  }
  // Reloading the weights for the next pass is cheaper than the spill that keeping them would cause.
  if constexpr (F::kPasses > 1) asm volatile("" ::: "memory");
}

template <class F, int kRows, int kColumns>
INLINE void tile_step(Reg (&sums)[kRows][kColumns], const typename F::Operand* const* rows,
                      const Line* const* strips, int64_t step) {
  UNROLL for (int pass = 0; pass < F::kPasses; pass++)
      tile_pass<F>(sums, rows, strips, step, pass, [&](int, int, Reg) __attribute__((always_inline)) {});
}

// Formats with a tile of their own overload this.
template <int kRows, int kStrips, class F, class Operand>
__attribute__((noinline)) void tile_of(F, const Operand* const* row_starts, const Strips& right,
                                       int first_strip, Prefetch& prefetch, Panel out) {
  constexpr int kColumns = kStrips * kRegs;
  Reg sums[kRows][kColumns];
  const typename F::Operand* rows[kRows];
  UNROLL for (int r = 0; r < kRows; r++) {
    rows[r] = row_starts[r];
    UNROLL for (int c = 0; c < kColumns; c++) sums[r][c] = Reg{};
  }
  const int64_t steps = right.steps;
  const int lines = prefetch.lines;
  for (int run = 0; run < right.runs; run++) {
    const Line* strips[kStrips];
    UNROLL for (int s = 0; s < kStrips; s++) strips[s] = right.starts[run][first_strip + s];
    const Line *next = prefetch.next, *end = prefetch.end;
    int64_t step = 0;
    while (next < end && step + kBurstSteps <= steps) {
      for (const Line* stop = next + lines; next < stop; next++) __builtin_prefetch(next, 0, 2);
      PRAGMA(GCC unroll 1)
      for (const int64_t stop = step + kBurstSteps; step < stop; step++)
        tile_step<F>(sums, rows, strips, step);
    }
    for (; step < steps; step++) tile_step<F>(sums, rows, strips, step);
    prefetch.next = next;
    UNROLL for (int r = 0; r < kRows; r++) rows[r] += steps * F::kDepth;
  }
  UNROLL for (int r = 0; r < kRows; r++) {
    UNROLL for (int c = 0; c < kColumns; c++) store(&out[r][first_strip * kStrip + c * kLanes], sums[r][c]);
  }
}

// out[r][16 s + lane] = rows[r] . strip s, for `count` rows, at most kTileRows.
template <class F, int kRows = kTileRows>
INLINE void tile(const typename F::Operand* const* rows, int count, const Strips& right, Prefetch& prefetch,
                 Panel out) {
  if constexpr (kRows > 1) {
    if (count < kRows) return tile<F, kRows - 1>(rows, count, right, prefetch, out);
  }
  constexpr int kFit = strips_at_once<F>(kRows);
  int s = 0;
  if constexpr (kFit >= 4) {
    for (; s + 4 <= right.count; s += 4) tile_of<kRows, 4>(F(), rows, right, s, prefetch, out);
  }
  if constexpr (kFit >= 2) {
    for (; s + 2 <= right.count; s += 2) tile_of<kRows, 2>(F(), rows, right, s, prefetch, out);
  }
  for (; s < right.count; s++) tile_of<kRows, 1>(F(), rows, right, s, prefetch, out);
}

// The height of the next tile. Heights are evened out, because a tile of one or two rows waits on latency.
INLINE int next_tile_rows(unsigned left) {
  const unsigned tiles = (left + kTileRows - 1) / kTileRows;
  return int((left + tiles - 1) / tiles);
}
