// Folding one block of int8 keys and values into some rows of attention. No scale spans tokens.
//
// Order of roundings: a query is mixed and rounded as a key is, and c = (its scale * (scale * log2 e)) / the
// size of a mixed block. Both products are exact integer sums. With the state of fold.h:
//   s = (float(q . k) * the key's scale) * c; -infinity for a key that the row must not see
//   m' = max(m, s);  a = exp2(m - m');  p = exp2(s - m');  l as in fold.h
//   w = p * the value's scale;  W = the block's largest w;  n = nearest_even(w * (16383 / W))
//   o = fma(o, a, float(n . v) * (W / 16383)), where W counts as 0 below 2^-100
// A sink starts m at its score * log2 e.
//
// The weights n have 14 bits, since a sink may outweigh its 63 neighbours by hundreds to one. They are two
// signed bytes of 7 bits, for any unit that multiplies bytes.

constexpr float kMostWeight = 16383;

#ifdef SUMS_IN_16_BITS
constexpr int kLimbs = 1;  // These multiply 16 bits anyway.
#else
constexpr int kLimbs = 2;
#endif

// For x up to 0: a cubic in x - nearest(x), by Horner's rule in FMAs, good to 0.0001. It gives 0 below -60.
INLINE Reg exp2(Reg x) {
  const Reg shifted = x + (kShifter + 127), r = x - (shifted - (kShifter + 127));
  const Reg series =
      fma(fma(fma(splat(0.05500896f), r, splat(0.24221137f)), r, splat(0.69328296f)), r, splat(1));
  return x < -60.0f ? Reg{} : series * Reg(Bits(shifted) << 23);
}

template <>
INLINE void start<Int8>(Query& query, const float* row, int size, const float* sink, Int8::Operand* operand) {
  if (sink) query.maximum = *sink * kLog2E, query.sums.regs[0][0] = 1;
  const float own =
      quantise_head(row, size, Int8::kOffset, [&](int i, const Rounded& q) { Int8::put(operand + i, q); });
  query.scale = own * (query.scale * kLog2E) / float(mix_block(size, kHeadMix));
}

// The stages of fold.h, for kPages pages.
template <int kPages>
INLINE void weigh(Query* queries, int count, const KeyBlock& block, Panel sums, float* rescales, float* steps,
                  Int8::Operand (*weights)[kKeyBlock]) {
  constexpr int kKeys = kPages * kPageTokens, kRows = round_up(Multiplier<Int8>::kRows, kStrip);
  const TokenScales* scales[kPages];
  UNROLL for (int p = 0; p < kPages; p++) scales[p] = block.cache.scales(block.pages[p], block.head);
  for (int r = 0; r < count; r++) {
    Query& query = queries[r];
    const Reg scale = splat(query.scale);
    const uint64_t seen = query.seen;
    Reg scores[kKeys / kLanes], best = splat(query.maximum);
    UNROLL for (int i = 0; i < kKeys; i += kLanes) {
      const TokenScales& page = *scales[i / kPageTokens];
      const Bits offset = Bits(load(page.key_totals + i % kPageTokens)) * Int8::kOffset;
      scores[i / kLanes] = __builtin_convertvector(Ints(Bits(load(sums[r] + i)) - offset), Reg) *
                           load(page.keys + i % kPageTokens) * scale;
    }
    if (seen != bits_below(kKeys)) {
      UNROLL for (int i = 0; i < kKeys; i += kLanes) scores[i / kLanes] = masked(scores[i / kLanes], seen, i);
    }
    UNROLL for (int i = 0; i < kKeys; i += kLanes) {
      store(sums[r] + i, scores[i / kLanes]);
      best = larger(scores[i / kLanes], best);
    }
    const float maximum = largest_lane(best);
    rescales[r] = query.maximum - maximum, query.maximum = maximum;
  }
  for (int r = 0; r < count; r += kLanes) store(rescales + r, exp2(load(rescales + r)));
  for (int r = 0; r < count; r++) {
    const Reg maximum = splat(queries[r].maximum);
    Sums own = queries[r].sums;
    Reg best = {};
    UNROLL for (int reg = 0; reg < kRegs; reg++) own.regs[reg] *= rescales[r];
    UNROLL for (int i = 0; i < kKeys; i += kLanes) {
      const Reg share = exp2(load(sums[r] + i) - maximum);
      const Reg weight = share * load(scales[i / kPageTokens]->values + i % kPageTokens);
      own.regs[i / kLanes % kRegs] += share;
      store(sums[r] + i, weight);
      best = larger(weight, best);
    }
    queries[r].sums = own, steps[r] = largest_lane(best);
  }
  alignas(64) float factors[kRows];
  for (int r = 0; r < count; r += kLanes) {
    const Reg most = load(steps + r);
    store(factors + r, most < 0x1p-100f ? Reg{} : kMostWeight / most);
    store(steps + r, most < 0x1p-100f ? Reg{} : most / kMostWeight);
  }
  for (int r = 0; r < count; r++) {
    const Reg factor = splat(factors[r]);
    UNROLL for (int group = 0; group < kKeyBlock; group += bounded::kGroupInputs) {
      Rounded limbs[kLimbs];
      UNROLL for (int reg = 0; reg < kGroupRegs; reg++) {
        const int i = group + reg * kLanes;
        const Ints n = i < kKeys ? Ints(load(sums[r] + i) * factor + kShifter) : Ints{};
        if constexpr (kLimbs == 1) limbs[0][reg] = n;
        if constexpr (kLimbs == 2) limbs[0][reg] = n & 127, limbs[kLimbs - 1][reg] = n >> 7 & 127;
      }
      UNROLL for (int limb = 0; limb < kLimbs; limb++)
          Int8::put(weights[kLimbs * r + limb] + group, limbs[limb]);
    }
  }
}

template <>
void fold<Int8>(Multiplier<Int8>& multiply, Query* queries, const Int8::Operand* rows, int64_t stride,
                int count, const KeyBlock& block, Panel) {
  constexpr int kRows = round_up(Multiplier<Int8>::kRows, kStrip);
  alignas(64) float sums[kLimbs * kRows][kPanel], rescales[kRows] = {}, steps[kRows] = {};
  alignas(64) Int8::Operand weights[kLimbs * kRows][kKeyBlock];

  multiply.expect(count), block.fetch(0);
  multiply(rows, stride, count, block.keys(), sums);
  block.fetch(1);
  if (block.used == 1) weigh<1>(queries, count, block, sums, rescales, steps, weights);
  if (block.used == 2) weigh<2>(queries, count, block, sums, rescales, steps, weights);
  if (block.used == 3) weigh<3>(queries, count, block, sums, rescales, steps, weights);
  if (block.used == 4) weigh<4>(queries, count, block, sums, rescales, steps, weights);
  block.fetch(2);

  for (int first = 0; first < block.cache.value_dim; first += kPanel) {
    const Strips values = block.values<Int8>(first);
    multiply(weights[0], kKeyBlock, kLimbs * count, values, sums);
    block.fetch(3);
    for (int r = 0; r < count; r++) {
      float* output = queries[r].output + first;
      const Reg rescale = splat(rescales[r]), step = splat(steps[r]);
      for (int i = 0; i < values.count * kStrip; i += kLanes) {
        Bits sum = Bits(load(sums[kLimbs * r] + i));
        if constexpr (kLimbs == 2) sum += Bits(load(sums[2 * r + 1] + i)) << 7;
        store(output + i, fma(load(output + i), rescale, __builtin_convertvector(Ints(sum), Reg) * step));
      }
    }
  }
}
