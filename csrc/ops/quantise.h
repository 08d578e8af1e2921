// Rows of weights or activations to int8, with one scale for the row.
//
// A few channels of real activations are far larger than the rest, and would take all of the 8 bits. So both
// sides of a product are first mixed as mixing.h describes, which keeps the product and spreads each outlier.
//
// Order of roundings: butterflies are (a + b, a - b), at rising distances; m = the largest magnitude after
// mixing; q = nearest_even(x * ((127 / m) * s)); scale = (m / 127) / s. If m is outside the range from kTiny
// to kHuge, every q is 0 and the scale is 0 or NaN. s is 1, but for the rows of bounded.h, where `shrinkage`
// finds it from exact sums.

// Rounded numbers are handed on 32 at a time, each in the low bits of its lane.
constexpr int kGroupRegs = bounded::kGroupInputs / kLanes;
using Rounded = Ints[kGroupRegs];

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

// The largest magnitude so far. They are compared as integers, among which NaN is above infinity.
struct Largest {
  Ints bits = {};

  INLINE void add(Reg x) { bits = Ints(magnitude(x)) > bits ? Ints(magnitude(x)) : bits; }
  // Infinite if any was out of range.
  INLINE float value() const { return largest_lane(Reg(bits) < kHuge ? Reg(bits) : splat(kInfinity)); }
};

// Butterflies among each kRuns runs of `run` numbers, in place. first(x, run's index, place in the run) comes
// before them.
template <int kRuns, class First>
INLINE Largest join_runs(float* work, int size, int run, const First& first) {
  Largest largest;
  for (int index = 0; index * run < size; index += kRuns) {
    for (int i = 0; i < run; i += kLanes) {
      float* at = work + index * run + i;
      Reg x[kRuns];
      UNROLL for (int r = 0; r < kRuns; r++) x[r] = first(load(at + r * run), index + r, i);
      butterflies(x);
      UNROLL for (int r = 0; r < kRuns; r++) store(at + r * run, x[r]), largest.add(x[r]);
    }
  }
  return largest;
}

template <int kRuns>
INLINE Largest join_runs(float* work, int size, int run) {
  const auto same = [&](Reg x, int, int) __attribute__((always_inline)) { return x; };
  return join_runs<kRuns>(work, size, run, same);
}

// Mixes across blocks. There must be more than one.
__attribute__((noinline)) float mix_blocks(float* work, const Windows& windows) {
  const int block = windows.block, size = windows.length * block;
  Largest largest;
  for (int window = 0; window < windows.count; window++) {
    float* own = work + windows.start(window);
    const Reg gain = splat(windows.gain);
    const auto flip = [&](Reg x, int index, int i) __attribute__((always_inline)) {
      return Reg(Bits(x) ^ Bits(load(windows.signs(window, index) + i))) * gain;
    };
    const bool odd = __builtin_ctz(windows.length) % 2;
    largest = windows.length == 2 ? join_runs<2>(own, size, block, flip)
              : odd               ? join_runs<8>(own, size, block, flip)
                                  : join_runs<4>(own, size, block, flip);
    for (int run = (odd ? 8 : 4) * block; run < size; run *= 4) largest = join_runs<4>(own, size, run);
  }
  for (int i = 0; i < windows.start(windows.count - 1); i += kLanes) largest.add(load(work + i));
  return largest.value();
}

// Pads a row to whole runs and mixes it, in blocks of up to four. Returns the largest magnitude.
template <int kRun>
INLINE float mix_row(const float* x, int size, float* work) {
  static_assert(kLargestMix == 4 * kSmallestMix && kRun <= kSmallestMix);
  const int padded = int(round_up(size, kRun)), block = mix_block(size, kRun);
  if (size < padded) {
    std::fill(std::copy_n(x, size, work), work + padded, 0.0f);
    x = work;
  }
  for (int run = 0; run < padded; run += kRun) {
    const uint32_t* signs = kSigns.bits + (run & (kLargestMix - 1));
    Reg mixed[kRun / kLanes];
    UNROLL for (int r = 0; r < kRun / kLanes; r++) {
      const Bits flipped = Bits(load(x + run + r * kLanes)) ^ Bits(load(signs + r * kLanes));
      mixed[r] = butterflies_in_lanes<1>(Reg(flipped), std::make_index_sequence<kLanes>());
    }
    butterflies(mixed);
    UNROLL for (int r = 0; r < kRun / kLanes; r++) store(work + run + r * kLanes, mixed[r]);
  }
  const Largest largest = block == 4 * kRun ? join_runs<4>(work, padded, kRun)
                          : block == kRun   ? join_runs<1>(work, padded, kRun)
                                            : join_runs<2>(work, padded, kRun);
  return largest.value();
}

// Each lane becomes the sum of those in its half of a group. See bounded.h.
template <int kDistance = kLanes / 2, class Vector>
INLINE Vector sum_halves(Vector x) {
  if constexpr (kDistance == 2)
    return x + Vector(swap_lanes<1>(Reg(x)));
  else
    return sum_halves<kDistance / 2>(x + Vector(swap_lanes<kDistance>(Reg(x))));
}

// How far a row is mixed, and what then limits its scale.
enum class Rounding { in_blocks, whole, bounded_weights, bounded_activations };

// How much of plain int8's `factor` keeps a row within the bounds. It looks at the plain integers, whose sums
// are exact in f32 in any order. Each of the two roundings moves a pair by up to 1, and a half's norm by 2.
template <Rounding kRounding>
INLINE float shrinkage(const float* work, int size, float factor) {
  constexpr bool kWeights = kRounding == Rounding::bounded_weights;
  Reg most_squares = {}, most_pair = {};
  for (int group = 0; group < size; group += bounded::kGroupInputs) {
    Reg squares = {}, pair = {};
    UNROLL for (int r = 0; r < kGroupRegs; r++) {
      const Reg q = load(work + group + r * kLanes) * factor + kShifter - kShifter;
      squares = add_exact_product(q, q, squares);
      if constexpr (!kWeights) pair = larger(magnitude(q + swap_lanes<1>(q)), pair);
    }
    most_squares = larger(sum_halves(squares), most_squares), most_pair = larger(pair, most_pair);
  }
  constexpr float kNorm = kWeights ? bounded::kWeightNorm : bounded::kActivationNorm;
  const float for_norm = (kNorm - 2.125f) / (__builtin_sqrtf(largest_lane(most_squares)) + 2);
  const float for_pairs =
      kWeights ? bounded::kMostWeight / 127.0f : (bounded::kMostPair - 1) / (largest_lane(most_pair) + 1);
  return std::min({for_norm, for_pairs, 1.0f});
}

// Calls put(i, rounded) for each group of the padded row, with `offset` added. Returns the scale.
template <Rounding kRounding, int kRun, class Put>
INLINE float quantise_in(float* work, const float* x, int size, int offset, const Put& put) {
  const int padded = int(round_up(size, kRun));
  float largest;
  if (kRounding != Rounding::in_blocks && padded > mix_block(size))
    mix_row<kRun>(x, size, work), largest = mix_blocks(work, Windows(padded));
  else
    largest = mix_row<kRun>(x, size, work);
  float factor = 127 / largest, scale = largest / 127;
  if (largest < kTiny || largest >= kHuge) {
    std::fill_n(work, padded, 0.0f);
    factor = 0, scale = largest < kTiny ? 0 : kNan;
  } else if constexpr (kRounding >= Rounding::bounded_weights) {
    const float shrink = shrinkage<kRounding>(work, padded, factor);
    factor *= shrink, scale /= shrink;
  }
  const float shifter = kShifter + float(offset);
  for (int i = 0; i < padded; i += bounded::kGroupInputs) {
    Rounded q;
    UNROLL for (int r = 0; r < kGroupRegs; r++) q[r] = Ints(load(work + i + r * kLanes) * factor + shifter);
    put(i, q);
  }
  return scale;
}

// For a row of a product.
template <Rounding kRounding, class Put>
INLINE float quantise(const float* x, int size, int offset, const Put& put) {
  static thread_local std::vector<Line> memory;
  const size_t lines = round_up(size, kSmallestMix) / kStrip;
  if (memory.size() < lines) memory.resize(lines);
  return quantise_in<kRounding, kSmallestMix>(reinterpret_cast<float*>(memory.data()), x, size, offset, put);
}

// Stores the low byte of each lane.
INLINE void store_bytes(int8_t* to, const Rounded& q) {
#ifdef HAS_NARROWING
  store_low_bytes(to, reinterpret_cast<const Reg*>(q));
#else
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  UNROLL for (int r = 0; r < kGroupRegs; r++) {
    // In one step, GCC 12 would move the lanes one by one.
    const Bytes bytes = __builtin_convertvector(__builtin_convertvector(q[r], Halves), Bytes);
    std::memcpy(to + r * kLanes, &bytes, sizeof bytes);
  }
#endif
}

float quantise_weights(const float* x, int size, Format format, int8_t* out) {
  const auto put = [&](int i, const Rounded& q) { store_bytes(out + i, q); };
  return format == Format::int8_bounded ? quantise<Rounding::bounded_weights>(x, size, 0, put)
         : format == Format::int4       ? quantise<Rounding::whole>(x, size, 0, put)
                                        : quantise<Rounding::in_blocks>(x, size, 0, put);
}
