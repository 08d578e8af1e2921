// The integer formats of a product's operands. See formats.h for what a format is.
//
// Order of summation: none matters, since 32-bit integer sums are exact and no instruction used can saturate.
// The result is (float(sum) * the row's scale) * the channel's scale.

#ifdef HAS_QUAD_DOT
struct Int8Steps {
  using Operand = int8_t;
  static constexpr int kPasses = 1, kOffset = kQuadOffset;

  static INLINE void put(Operand* to, Ints q) { store_bytes(to, q); }
  static INLINE Reg left(const Operand* x, int) { return splat_word(x); }
  static INLINE Reg right(const uint32_t* words, int) { return load(words); }
  static INLINE Reg add(Reg a, Reg b, Reg sum) { return add_quad_products(a, b, sum); }
};
#else
// Without a byte instruction that is safe, a step takes the even bytes and then the odd ones as 16-bit pairs.
struct Int8Steps {
  using Operand = int16_t;
  using Shorts = int16_t __attribute__((vector_size(sizeof(Reg))));
  using UnsignedShorts = uint16_t __attribute__((vector_size(sizeof(Reg))));
  static constexpr int kPasses = 2, kOffset = 0;

  template <size_t... kLane>
  static INLINE Ints evens_first(Ints q, std::index_sequence<kLane...>) {
    return Ints{q[kLane / 4 * 4 + kLane % 2 * 2 + kLane / 2 % 2]...};
  }
  static INLINE void put(Operand* to, Ints q) {
    using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
    const Halves halves = __builtin_convertvector(evens_first(q, std::make_index_sequence<kLanes>()), Halves);
    std::memcpy(to, &halves, sizeof halves);
  }
  static INLINE Reg left(const Operand* x, int pass) { return splat_word(x + 2 * pass); }
  static INLINE Reg right(const uint32_t* words, int pass) {
    const UnsignedShorts bytes = UnsignedShorts(load(words));
    return Reg(Shorts(pass == 0 ? bytes << 8 : bytes) >> 8);
  }
  static INLINE Reg add(Reg a, Reg b, Reg sum) { return add_short_products(a, b, sum); }
};
#endif

#if defined(HAS_BYTE_PAIRS) && !defined(HAS_QUAD_DOT)
#define MULTIPLIES_LEVELS
// Rows for int4_product.h, which takes unsigned bytes.
struct Int4Steps {
  using Operand = int8_t;
  static constexpr int kOffset = 128;

  static INLINE void put(Operand* to, Ints q) { store_bytes(to, q); }
};
#else
using Int4Steps = Int8Steps;  // The weights are expanded to int8, a panel at a time.
#endif

template <class Steps>
struct Quantised : Steps {
  using Steps::kOffset;
  using typename Steps::Operand;
  static constexpr int kDepth = 4;

  // The row's scale follows its padded integers.
  static INLINE void put_row(Operand* to, const float* x, int size) {
    const float scale = quantise(x, size, kOffset, [&](int i, Ints q) { Steps::put(to + i, q); });
    std::memcpy(to + round_up(size, kSmallestMix), &scale, sizeof scale);
  }

  static INLINE void rescale(float* sums, int count, const Operand* row, const Matrix& matrix, int channel) {
    const Reg row_scale = splat_word(row + round_up(matrix.inputs, kSmallestMix));
    const float* scales = matrix.scales() + channel;
    const int32_t* totals = matrix.totals() + channel;
    for (int i = 0; i < count; i += kLanes) {
      const Ints exact = Ints(Bits(load(sums + i)) - Bits(load(totals + i)) * kOffset);
      store(sums + i, __builtin_convertvector(exact, Reg) * row_scale * load(scales + i));
    }
  }
};

struct Int8 : Quantised<Int8Steps> {};
struct Int4 : Quantised<Int4Steps> {};

template <class F>
constexpr bool kQuantised = std::is_same_v<F, Int8> || std::is_same_v<F, Int4>;

// Calls `call` with a value of the format's type.
template <class Call>
INLINE auto with_format(Format format, const Call& call) {
  switch (format) {
    case Format::f32:
      return call(F32());
    case Format::bf16:
      return call(Bf16());
    case Format::int8:
      return call(Int8());
    case Format::int4:
      return call(Int4());
  }
  __builtin_unreachable();
}

// The same for the formats of keys and values. python/ refuses the others.
template <class Call>
INLINE void with_kv_format(Format format, const Call& call) {
  switch (format) {
    case Format::f32:
      return call(F32());
    case Format::bf16:
      return call(Bf16());
    case Format::int8:
    case Format::int4:
      __builtin_trap();
  }
}
