// The tile of blocked bf16.
//
// Order of summation: that of Intel's AMX. Of each 32 products along K, the even ones form a chain E from +0
// and the odd ones a chain O, by FMAs. Then the sum C, which began at +0, becomes C + (E + O).
//
// The registers hold one chain at a time, so the tile keeps its size. O waits in L1 meanwhile, and so does C.

// Half a block, which is also a page of values.
constexpr int kHalfSteps = kBf16Block / 4;

template <int kRows, int kStrips, class Steps, int kSpan, class Operand>
__attribute__((noinline)) void tile_of(Blocked<Steps, kSpan>, const Operand* const* row_starts,
                                       const Strips& right, int first_strip, Prefetch& prefetch, Panel out) {
  constexpr int kColumns = kStrips * kRegs;
  Reg odd[kRows][kColumns], totals[kRows][kColumns];
  const Operand* rows[kRows];
  UNROLL for (int r = 0; r < kRows; r++) {
    rows[r] = row_starts[r];
    UNROLL for (int c = 0; c < kColumns; c++) totals[r][c] = Reg{};
  }
  asm volatile("" ::"r"(odd), "r"(totals) : "memory");
  const bool paged = right.runs > 1;
  Prefetch ahead = prefetch;
  for (int half = 0; half < right.runs * right.steps / kHalfSteps; half += 2) {
    UNROLL for (int pass = 0; pass < 2; pass++) {
      Reg sums[kRows][kColumns] = {};
      UNROLL for (int part = 0; part < 2; part++) {
        const Line* strips[kStrips];
        const Operand* parts[kRows];
        UNROLL for (int s = 0; s < kStrips; s++) {
          strips[s] = paged
                          ? right.starts[half + part][first_strip + s]
                          : right.starts[0][first_strip + s] + (half + part) * kHalfSteps * kStepLines<Steps>;
        }
        UNROLL for (int r = 0; r < kRows; r++) parts[r] = rows[r] + part * 2 * kHalfSteps;
        UNROLL for (int step = 0; step < kHalfSteps; step += kSpan) {
          if (step == kBurstSteps) ahead.burst();
          // Each sum leaves after its last product, so that the stores and additions hide among the others.
          const auto retire = [&](int r, int c, Reg sum) __attribute__((always_inline)) {
            if (part == 0 || step + kSpan < kHalfSteps) return;
            if (pass == 0) odd[r][c] = sum;
            if (pass == 1) totals[r][c] += odd[r][c] + sum;
            asm volatile("" ::: "memory");
          };
          tile_pass<Steps>(sums, parts, strips, step, pass, retire);
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; r++) rows[r] += kBf16Block;
  }
  prefetch.next = ahead.next;
  UNROLL for (int r = 0; r < kRows; r++) {
    UNROLL for (int c = 0; c < kColumns; c++) store(out[r] + first_strip * kStrip + c * kLanes, totals[r][c]);
  }
}
