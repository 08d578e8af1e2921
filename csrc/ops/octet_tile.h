// The int8 tile of ARM's i8mm, whose instruction takes two rows by two channels, eight bytes deep.
//
// Order of summation: none matters, since the sums are exact integers.

#ifdef HAS_OCTET_DOT
template <int kRows, int kStrips, class Operand, class = std::enable_if_t<(kRows > 1)>>
__attribute__((noinline)) void tile_of(Int8Steps, const Operand* const* rows, const Strips& right,
                                       int first_strip, Prefetch& prefetch, Panel out) {
  using Octets = uint64_t __attribute__((vector_size(sizeof(Reg))));
  constexpr int kPairs = (kRows + 1) / 2;
  for (int strip = first_strip; strip < first_strip + kStrips; strip++) {
    Reg sums[kPairs][kStrip / 2] = {};
    for (int run = 0, at = 0; run < right.runs; run++) {
      const Line* lines = right.starts[run][strip];
      for (int step = 0; step < right.steps; step += 2, at += 8) {
        if (step % (kBurstSteps * kStrips) == 0) prefetch.burst();
        Reg left[kPairs];
        UNROLL for (int p = 0; p < kPairs; p++) {
          uint64_t upper, lower;
          std::memcpy(&upper, rows[2 * p] + at, 8);
          std::memcpy(&lower, rows[std::min(2 * p + 1, kRows - 1)] + at, 8);
          left[p] = Reg(Octets{upper, lower});
        }
        UNROLL for (int c = 0; c < kRegs; c++) {
          const Reg a = load(lines[step].words + c * kLanes), b = load(lines[step + 1].words + c * kLanes);
          const Reg channels[] = {__builtin_shufflevector(a, b, 0, 4, 1, 5),
                                  __builtin_shufflevector(a, b, 2, 6, 3, 7)};
          UNROLL for (int i = 0; i < 2 * kPairs; i++) {
            Reg& sum = sums[i / 2][2 * c + i % 2];
            sum = add_octet_products(left[i / 2], channels[i % 2], sum);
          }
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int c = 0; c < kRegs; c++) {
        const Octets a = Octets(sums[r / 2][2 * c]), b = Octets(sums[r / 2][2 * c + 1]);
        store(out[r] + strip * kStrip + c * kLanes, Reg(Octets{a[r % 2], b[r % 2]}));
      }
    }
  }
}
#endif
