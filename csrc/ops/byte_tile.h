// The tile of bounded int8 and of int4, where bytes multiply in pairs. bounded.h and int4_codes.h show that
// no 16-bit sum is wrong.
//
// Order of summation: none matters. The registers hold a group's 16-bit sums, and the 32-bit ones are in L1.

#ifdef SUMS_IN_16_BITS
// Besides its steps, a format here says where a group's weights are, how its sums start, and by what they are
// multiplied as they are widened.
template <class Steps>
struct Grouped : Steps {};

INLINE Reg add_byte_pairs(Reg unsigned_bytes, Reg signed_bytes, Reg sum) {
  sum = Reg(UnsignedShorts(sum) + UnsignedShorts(byte_pair_products(unsigned_bytes, signed_bytes)));
  hide(sum);
  return sum;
}

struct OffsetWeights : BoundedSteps {
  static constexpr int kPasses = 1;

  static INLINE const Line* lines(const Line* strip, unsigned group) {
    return strip + group * bounded::kGroupSteps;
  }
  static INLINE Reg start(const Operand* row) { return splat_word(row + bounded::kGroupInputs); }
  static INLINE Reg multipliers(const Line*, unsigned, int) { return Reg(Shorts{} + 1); }
  static INLINE Reg left(const Operand* x, int) { return splat_word(x); }
  static INLINE Reg right(const uint32_t* words, int) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof(Reg))));
    return Reg(Bytes(load(words)) + uint8_t(bounded::kMostWeight));
  }
  static INLINE Reg add(Reg a, Reg b, Reg sum, int) { return add_byte_pairs(b, a, sum); }
};

// For many rows, which share a copy of the weights that has the offset already.
struct UnsignedWeights : OffsetWeights {
  static INLINE Reg right(const uint32_t* words, int) { return load(words); }
};

struct DecodedLevels : Int4Steps {
  static constexpr int kPasses = 1;

  static INLINE const Line* lines(const Line* strip, unsigned group) { return strip + group * kDecodedLines; }
  static INLINE Reg start(const Operand*) { return Reg{}; }
  static INLINE Reg multipliers(const Line* strip, unsigned group, int lane) {
    return load(lines(strip, group)[int4::kGroupSteps].words + lane);
  }
  static INLINE Reg left(const Operand* x, int pass) { return splat_word(x + 4 * pass); }
  static INLINE Reg right(const uint32_t* words, int) { return load(words); }
  static INLINE Reg add(Reg a, Reg b, Reg sum, int) { return add_byte_pairs(a, b, sum); }
};

// For few rows, which decode the weights as they go. A line is then one step of two passes.
struct PackedLevels : DecodedLevels {
  static constexpr int kDepth = 8, kPasses = 2;

  static INLINE const Line* lines(const Line* strip, unsigned group) {
    return strip + int4::level_line(group);
  }
  static INLINE Reg multipliers(const Line* strip, unsigned group, int lane) {
    return multipliers_of(strip, group, lane);
  }
  static INLINE Reg right(const uint32_t* words, int pass) { return levels_of(words, pass); }
};

template <int kRows, int kStrips, class Steps, class Operand>
__attribute__((noinline)) void tile_of(Grouped<Steps>, const Operand* const* row_starts, const Strips& right,
                                       int first_strip, Prefetch& prefetch, Panel out) {
  constexpr int kColumns = kStrips * kRegs;
  constexpr bool kPacked = Steps::kPasses > 1;
  Reg totals[kRows][kColumns], decoded[kColumns];
  const Operand* rows[kRows];
  const Line* strips[kStrips];
  UNROLL for (int r = 0; r < kRows; r++) {
    rows[r] = row_starts[r];
    UNROLL for (int c = 0; c < kColumns; c++) totals[r][c] = Reg{};
  }
  asm volatile("" ::"r"(totals), "r"(decoded) : "memory");
  UNROLL for (int s = 0; s < kStrips; s++) strips[s] = right.starts[0][first_strip + s];
  Prefetch ahead = prefetch;
  for (unsigned group = 0, groups = right.steps / bounded::kGroupSteps; group < groups; group++) {
    const auto multipliers = [&](int c) __attribute__((always_inline)) {
      return Steps::multipliers(strips[c / kRegs], group, c % kRegs * kLanes);
    };
    // Later there would be no registers to spare.
    UNROLL for (int c = 0; kPacked && c < kColumns; c++) decoded[c] = multipliers(c);
    const Line* lines[kStrips];
    UNROLL for (int s = 0; s < kStrips; s++) lines[s] = Steps::lines(strips[s], group);
    Reg sums[kRows][kColumns];
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int c = 0; c < kColumns; c++) sums[r][c] = Steps::start(rows[r]);
    }
    UNROLL for (int step = 0; step < bounded::kGroupSteps; step++) {
      if (step % kBurstSteps == 2) ahead.burst();
      // Each sum leaves after its last product, so that the stores hide among the other products.
      const auto widen = [&](int r, int c, Reg sum) __attribute__((always_inline)) {
        if (step + 1 < bounded::kGroupSteps) return;
        totals[r][c] = add_short_products(sum, kPacked ? decoded[c] : multipliers(c), totals[r][c]);
        asm volatile("" ::: "memory");
      };
      tile_pass<Steps>(sums, rows, lines, step / Steps::kPasses, step % Steps::kPasses, widen);
    }
    UNROLL for (int r = 0; r < kRows; r++) rows[r] += Steps::kGroupSize;
  }
  prefetch.next = ahead.next;
  UNROLL for (int r = 0; r < kRows; r++) {
    UNROLL for (int c = 0; c < kColumns; c++) store(out[r] + first_strip * kStrip + c * kLanes, totals[r][c]);
  }
}
#endif
