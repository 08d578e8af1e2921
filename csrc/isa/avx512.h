// The primitives that the AVX-512 variants use: 32 registers of 16 lanes.

constexpr int kLanes = 16, kAccumulators = 24;
using Reg = float __attribute__((vector_size(64)));

INLINE Reg splat(float x) { return _mm512_set1_ps(x); }
INLINE Reg fma(Reg a, Reg b, Reg c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Reg add_exact_product(Reg a, Reg b, Reg c) { return fma(a, b, c); }
INLINE Reg add_short_products(Reg a, Reg b, Reg c) {
  return Reg(_mm512_add_epi32(__m512i(c), _mm512_madd_epi16(__m512i(a), __m512i(b))));
}
INLINE Reg byte_table(const int8_t* table) {
  return Reg(_mm512_maskz_broadcast_i32x4(0xffff, _mm_load_si128(reinterpret_cast<const __m128i*>(table))));
}
INLINE Reg look_up(Reg table, Reg indices) {
  return Reg(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

#define HAS_BYTE_PAIRS
INLINE Reg byte_pair_products(Reg a, Reg b) { return Reg(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }

#define HAS_NARROWING
INLINE void store_low_bytes(int8_t* to, const Reg* x) {
  UNROLL for (int r = 0; r < 2; r++)
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to) + r, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x[r])));
}

#ifdef HAS_QUAD_DOT
constexpr int kQuadOffset = 128;  // the left bytes are unsigned
INLINE Reg add_quad_products(Reg a, Reg b, Reg c) {
  return Reg(_mm512_dpbusd_epi32(__m512i(c), __m512i(a), __m512i(b)));
}
#endif
