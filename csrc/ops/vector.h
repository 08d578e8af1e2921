// Loads, stores and reductions over one variant's registers.
//
// Order of summation along a row: element i goes to virtual lane i % 16, each lane adds its elements from
// left to right, and then lane j adds lane j + 8, j + 4, j + 2 and j + 1 in turn.

using Bits = uint32_t __attribute__((vector_size(sizeof(Reg))));
using Ints = int32_t __attribute__((vector_size(sizeof(Reg))));
constexpr int kRegs = kStrip / kLanes;  // registers to 16 virtual lanes
constexpr float kInfinity = __builtin_inff(), kNan = __builtin_nanf("");

INLINE Reg load(const void* from) {
  Reg x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

INLINE void store(void* to, Reg x) { std::memcpy(to, &x, sizeof x); }

// The same 32 bits in every lane, whatever they hold.
INLINE Reg splat_word(const void* from) {
  float word;
  std::memcpy(&word, from, sizeof word);
  return splat(word);
}

// Tails pass through the same vector code as the rest of a row, so that they round alike.
INLINE Reg load(const float* from, int64_t left, float fill = 0) {
  if (__builtin_expect(left >= kLanes, 1)) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; i++) lanes[i] = i < left ? from[i] : fill;
  return load(lanes);
}

INLINE void store(float* to, Reg x, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return store(to, x);
  float lanes[kLanes];
  store(lanes, x);
  for (int i = 0; i < left; i++) to[i] = lanes[i];
}

// Pins a value to a register here, and keeps the compiler from reasoning about it.
INLINE void hide(Reg& x) {
#if defined(__x86_64__) && !defined(MODELLED)
  asm volatile("" : "+v"(x));
#elif defined(__aarch64__) && !defined(MODELLED)
  asm volatile("" : "+w"(x));
#else
  asm volatile("" : "+m"(x));
#endif
}

INLINE Reg magnitude(Reg x) { return Reg(Bits(x) & 0x7fffffff); }

// Gives b if either is NaN. The maximum instructions of x86 and ARM disagree there, so it is spelt out.
INLINE Reg larger(Reg a, Reg b) { return a > b ? a : b; }

template <int kDistance, size_t... kLane>
INLINE Reg swap_lanes(Reg x, std::index_sequence<kLane...>) {
  return Reg{x[kLane ^ kDistance]...};
}

template <int kDistance>
INLINE Reg swap_lanes(Reg x) {
  return swap_lanes<kDistance>(x, std::make_index_sequence<kLanes>());
}

template <int kDistance = kLanes / 2>
INLINE float largest_lane(Reg x) {
  x = larger(swap_lanes<kDistance>(x), x);
  if constexpr (kDistance == 1)
    return x[0];
  else
    return largest_lane<kDistance / 2>(x);
}

template <int kDistance = kLanes / 2>
INLINE float sum_lanes(Reg x) {
  x += swap_lanes<kDistance>(x);
  if constexpr (kDistance == 1)
    return x[0];
  else
    return sum_lanes<kDistance / 2>(x);
}

// Sixteen running sums.
struct Sums {
  Reg regs[kRegs];
};

INLINE float total(Sums sums) {
  UNROLL for (int half = kRegs / 2; half > 0; half /= 2) {
    UNROLL for (int r = 0; r < half; r++) sums.regs[r] += sums.regs[r + half];
  }
  return sum_lanes(sums.regs[0]);
}

// Whether every element is below kHuge in magnitude, which NaN is not.
INLINE bool in_range(const float* x, int size) {
  Reg outside = {};
  for (int i = 0; i < size; i += kLanes) {
    outside = magnitude(load(x + i, size - i)) < kHuge ? outside : splat(1);
  }
  return largest_lane(outside) == 0;
}

// The largest element of a row that has no NaN.
INLINE float largest(const float* x, int size) {
  Reg best = splat(-kInfinity);
  for (int i = 0; i < size; i += kLanes) best = larger(load(x + i, size - i, -kInfinity), best);
  return largest_lane(best);
}
