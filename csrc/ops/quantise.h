// Rows of weights or activations to int8, with one scale for the row.
//
// A few channels of real activations are far larger than the rest, and would take all of the 8 bits. So both
// sides of a product are first mixed by the same Hadamard matrix, which keeps the product and spreads each
// outlier over a block. Fixed random signs keep a row's mean from gathering in one channel.
//
// Order of roundings: flip the signs; butterflies (a + b, a - b) at distances 1, 2, 4 and on to half a block;
// m = the largest magnitude; q = nearest_even(x * (127 / m)); scale = m / 127. If m is outside the range
// from kTiny to kHuge, every q is 0 and the scale is 0 or NaN.

struct Signs {
  alignas(64) uint32_t bits[kLargestMix] = {};
  constexpr Signs() {
    for (int i = 0; i < kLargestMix; i++) bits[i] = uint32_t(mix(i) >> 63) << 31;
  }
};
constexpr Signs kSigns;

template <int kDistance, size_t... kLane>
INLINE Reg butterflies_in_lanes(Reg x, std::index_sequence<kLane...> lanes) {
  x = add_exact_product(x, Reg{(kLane & kDistance ? -1.0f : 1.0f)...}, swap_lanes<kDistance>(x));
  if constexpr (2 * kDistance < kLanes) return butterflies_in_lanes<2 * kDistance>(x, lanes);
  return x;
}

template <int kCount>
INLINE void butterflies(Reg (&x)[kCount]) {
  UNROLL for (int distance = 1; distance < kCount; distance *= 2) {
    UNROLL for (int i = 0; i < kCount; i++) {
      if (i & distance) continue;
      const Reg a = x[i], b = x[i + distance];
      x[i] = a + b;
      x[i + distance] = a - b;
    }
  }
}

// Joins mixed runs into blocks of kRuns, in place. Returns the largest magnitude, or NaN if there is one.
template <int kRuns>
INLINE float join_runs(float* work, int size) {
  Ints largest = {};  // as integers, among which NaN is above infinity
  for (int block = 0; block < size; block += kRuns * kSmallestMix) {
    for (int i = block; i < block + kSmallestMix; i += kLanes) {
      Reg x[kRuns];
      UNROLL for (int r = 0; r < kRuns; r++) x[r] = load(work + i + r * kSmallestMix);
      butterflies(x);
      UNROLL for (int r = 0; r < kRuns; r++) {
        store(work + i + r * kSmallestMix, x[r]);
        const Ints bits = Ints(magnitude(x[r]));
        largest = bits > largest ? bits : largest;
      }
    }
  }
  return largest_lane(Reg(largest) < kHuge ? Reg(largest) : splat(kInfinity));
}

// Calls put(i, q) for each register of the padded row, with `offset` added to q. Returns the scale.
template <class Put>
INLINE float quantise(const float* x, int size, int offset, const Put& put) {
  static_assert(kLargestMix == 4 * kSmallestMix);
  const int padded = int(round_up(size, kSmallestMix)), block = mix_block(size);
  static thread_local std::vector<Line> memory;
  if (memory.size() < size_t(padded / kStrip)) memory.resize(padded / kStrip);
  float* work = reinterpret_cast<float*>(memory.data());
  for (int run = 0; run < padded; run += kSmallestMix) {
    Reg mixed[kSmallestMix / kLanes];
    UNROLL for (int r = 0; r < kSmallestMix / kLanes; r++) {
      const int i = run + r * kLanes;
      const Bits flipped =
          Bits(load(x + i, size - i)) ^ Bits(load(kSigns.bits + (run & (kLargestMix - 1)) + r * kLanes));
      mixed[r] = butterflies_in_lanes<1>(Reg(flipped), std::make_index_sequence<kLanes>());
    }
    butterflies(mixed);
    UNROLL for (int r = 0; r < kSmallestMix / kLanes; r++) store(work + run + r * kLanes, mixed[r]);
  }
  const float largest = block == kLargestMix    ? join_runs<4>(work, padded)
                        : block == kSmallestMix ? join_runs<1>(work, padded)
                                                : join_runs<2>(work, padded);
  if (largest < kTiny || largest >= kHuge) {
    for (int i = 0; i < padded; i += kLanes) put(i, Ints{} + offset);
    return largest < kTiny ? 0 : kNan;
  }
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const float factor = 127 / largest, shifter = 0x1.8p23f + float(offset);
  for (int i = 0; i < padded; i += kLanes) put(i, Ints(load(work + i) * factor + shifter));
  return largest / 127;
}

// Stores the low byte of each lane.
INLINE void store_bytes(int8_t* to, Ints x) {
#ifdef HAS_NARROWING
  store_low_bytes(to, Reg(x));
#else
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  // In one step, GCC 12 would move the lanes one by one.
  const Bytes bytes = __builtin_convertvector(__builtin_convertvector(x, Halves), Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
#endif
}

float quantise_weights(const float* x, int size, int8_t* out) {
  return quantise(x, size, 0, [&](int i, Ints q) { store_bytes(out + i, q); });
}
