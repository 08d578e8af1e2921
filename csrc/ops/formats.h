// The floating-point formats of a product's operands, and one step along K in each.
//
// Order of summation: f32 adds one product a step, with an FMA. bf16 adds two, the odd one first, each
// rounded into the f32 sum on its own. That is the order of vdpbf16ps, which two FMAs reproduce exactly.

INLINE Reg limit_bf16(Reg x) {
  const Reg size = magnitude(x);
  return size < kTiny ? Reg{} : size < kHuge ? x : splat(kNan);
}

// Rounds to nearest even, and keeps the result as f32.
INLINE Reg round_bf16(Reg x) {
  const Bits bits = Bits(limit_bf16(x));
  return Reg((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// A format's step is `kPasses` rounds of add(left(row), right(line), sum).
struct F32 {
  using Operand = float;  // in activations that are about to be multiplied
  static constexpr int kDepth = 1, kPasses = 1;

  static INLINE void put(Operand* to, Reg x) { store(to, x); }
  static INLINE Reg left(const Operand* x, int) { return splat(*x); }
  static INLINE Reg right(const uint32_t* words, int) { return load(words); }
  static INLINE Reg add(Reg a, Reg b, Reg sum) { return fma(a, b, sum); }
};

#ifdef HAS_PAIR_DOT
struct Bf16 {
  using Operand = uint16_t;
  static constexpr int kDepth = 2, kPasses = 1;

  static INLINE void put(Operand* to, Reg x) { store_bf16(to, limit_bf16(x)); }
  static INLINE Reg left(const Operand* x, int) { return splat_word(x); }
  static INLINE Reg right(const uint32_t* words, int) { return load(words); }
  static INLINE Reg add(Reg a, Reg b, Reg sum) { return add_pair_products(a, b, sum); }
};
#else
struct Bf16 {
  using Operand = float;  // rounded but left wide, so that the inner loop widens only the weights
  static constexpr int kDepth = 2, kPasses = 2;

  static INLINE void put(Operand* to, Reg x) { store(to, round_bf16(x)); }
  static INLINE Reg left(const Operand* x, int pass) { return splat(x[1 - pass]); }
  static INLINE Reg right(const uint32_t* words, int pass) {
    const Bits pairs = Bits(load(words));
    return Reg(pass == 0 ? pairs & 0xffff0000 : pairs << 16);
  }
  static INLINE Reg add(Reg a, Reg b, Reg sum) { return add_exact_product(a, b, sum); }
};
#endif

// bf16 whose weights were widened beforehand, into a line for each pass.
struct WideBf16 : Bf16 {
  static INLINE Reg right(const uint32_t* words, int pass) { return load(words + pass * kStrip); }
};

template <class F>
constexpr int kStepLines = std::is_same_v<F, WideBf16> ? F::kPasses : 1;

// Converts a row, and pads it with zeros to whole strips.
template <class F>
INLINE void put_row(typename F::Operand* to, const float* x, int size) {
  for (int i = 0; i < round_up(size, kStrip); i += kLanes) F::put(to + i, load(x + i, size - i));
}
