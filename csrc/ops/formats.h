// The floating-point formats of a product's operands, and one step along K in each.
//
// Order of summation: f32 adds one product a step, with an FMA. bf16 adds two, the odd one first, each
// rounded into the f32 sum on its own. That is the order of vdpbf16ps, which two FMAs reproduce exactly.
// Blocked bf16 keeps the odd and the even products in chains of their own, as blocked_tile.h describes.

INLINE Reg limit_bf16(Reg x) {
  const Reg size = magnitude(x);
  return size < kTiny ? Reg{} : size < kHuge ? x : splat(kNan);
}

// Rounds to nearest even, and keeps the result as f32.
INLINE Reg round_bf16(Reg x) {
  const Bits bits = Bits(limit_bf16(x));
  return Reg((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

INLINE void put_bf16(uint16_t* to, Reg x) {
#ifdef HAS_PAIR_DOT
  store_bf16(to, limit_bf16(x));
#else
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Halves halves = __builtin_convertvector(Bits(round_bf16(x)) >> 16, Halves);
  std::memcpy(to, &halves, sizeof halves);
#endif
}

// A format's step is `kPasses` rounds of add(left(row, pass), right(line, pass), sum, pass).
struct F32 {
  using Operand = float;  // in activations that are about to be multiplied
  static constexpr int kDepth = 1, kPasses = 1;

  static INLINE void put(Operand* to, Reg x) { store(to, x); }
  static INLINE Reg left(const Operand* x, int) { return splat(*x); }
  static INLINE Reg right(const uint32_t* words, int) { return load(words); }
  static INLINE Reg add(Reg a, Reg b, Reg sum, int) { return fma(a, b, sum); }
};

// Pass 0 takes the odd product, and pass 1 the even one.
struct Bf16ByFma {
  using Operand = float;  // rounded but left wide, so that the inner loop widens only the weights
  static constexpr int kDepth = 2, kPasses = 2;

  static INLINE void put(Operand* to, Reg x) { store(to, round_bf16(x)); }
  static INLINE Reg left(const Operand* x, int pass) { return splat(x[1 - pass]); }
  static INLINE Reg right(const uint32_t* words, int pass) {
    const Bits pairs = Bits(load(words));
    return Reg(pass == 0 ? pairs & 0xffff0000 : pairs << 16);
  }
  static INLINE Reg add(Reg a, Reg b, Reg sum, int) { return add_exact_product(a, b, sum); }
};

// The same with weights that were widened beforehand, into a line for each pass.
struct WideBf16 : Bf16ByFma {
  static INLINE Reg right(const uint32_t* words, int pass) { return load(words + pass * kStrip); }
};

// For instructions that read pairs of bf16.
struct Bf16Pairs {
  using Operand = uint16_t;
  static constexpr int kDepth = 2;

  static INLINE void put(Operand* to, Reg x) { put_bf16(to, x); }
  static INLINE Reg left(const Operand* x, int) { return splat_word(x); }
  static INLINE Reg right(const uint32_t* words, int) { return load(words); }
};

// kSpan is the steps that one instruction takes of a chain.
template <class Steps, int kSpan = 1>
struct Blocked : Steps {};

#if defined(HAS_PAIR_DOT)
struct Bf16 : Bf16Pairs {
  static constexpr int kPasses = 1;

  static INLINE Reg add(Reg a, Reg b, Reg sum, int) { return add_pair_products(a, b, sum); }
};

// Each pair holds one chain's terms of two steps, with the earlier in the high half.
struct RegroupedBf16 : Bf16 {
  template <size_t... kLane>
  static INLINE Reg regroup(Reg x, std::index_sequence<kLane...>) {
    return Reg{x[kLane / 4 * 4 + 3 - kLane % 2 * 2 - kLane / 2 % 2]...};
  }
  static INLINE void put(Operand* to, Reg x) { put_bf16(to, regroup(x, std::make_index_sequence<kLanes>())); }
  static INLINE Reg left(const Operand* x, int pass) { return splat_word(x + 2 * pass); }
  static INLINE Reg right(const uint32_t* words, int pass) {
    const Bits earlier = Bits(load(words)), later = Bits(load(words + kStrip));
    return Reg(pass == 0 ? (earlier & 0xffff0000) | later >> 16 : earlier << 16 | (later & 0xffff));
  }
};
using BlockedBf16 = Blocked<RegroupedBf16, 2>;
#elif defined(HAS_HALF_FMA)
struct Bf16 : Bf16Pairs {
  static constexpr int kPasses = 2;

  static INLINE Reg add(Reg a, Reg b, Reg sum, int pass) {
    return pass == 0 ? add_odd_product(a, b, sum) : add_even_product(a, b, sum);
  }
};
using BlockedBf16 = Blocked<Bf16>;
#elif defined(HAS_MATRIX_UNIT)
using Bf16 = Bf16ByFma;
using BlockedBf16 = Blocked<Bf16Pairs>;
#else
using Bf16 = Bf16ByFma;
using BlockedBf16 = Blocked<Bf16>;
#endif

template <class F>
constexpr int kStepLines = std::is_base_of_v<WideBf16, F> ? 2 : 1;

// The inputs that a format takes at once, to which its rows are padded.
template <class F>
constexpr int kPadding = std::is_same_v<F, BlockedBf16> ? kBf16Block : kStrip;

// Converts a row, and pads it with zeros.
template <class F>
INLINE void put_row(typename F::Operand* to, const float* x, int size) {
  for (int i = 0; i < round_up(size, kPadding<F>); i += kLanes) F::put(to + i, load(x + i, size - i));
}
