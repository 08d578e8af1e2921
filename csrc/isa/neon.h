// The primitives that the ARM variants use: 32 registers of 4 lanes.
// BFDOT rounds differently from the bf16 rule, so it is not among them.

#ifdef HAS_OCTET_DOT
constexpr int kLanes = 4, kAccumulators = 24;  // for three pairs of rows
#else
constexpr int kLanes = 4, kAccumulators = 20;
#endif
using Reg = float __attribute__((vector_size(16)));

INLINE Reg splat(float x) { return vdupq_n_f32(x); }
INLINE Reg fma(Reg a, Reg b, Reg c) { return vfmaq_f32(c, a, b); }
INLINE Reg add_exact_product(Reg a, Reg b, Reg c) { return fma(a, b, c); }
INLINE Reg add_short_products(Reg a, Reg b, Reg c) {
  return Reg(vpadalq_s16(int32x4_t(c), vmulq_s16(int16x8_t(a), int16x8_t(b))));
}
INLINE Reg byte_table(const int8_t* table) { return Reg(vld1q_s8(table)); }
INLINE Reg look_up(Reg table, Reg indices) { return Reg(vqtbl1q_s8(int8x16_t(table), uint8x16_t(indices))); }

#ifdef HAS_QUAD_DOT
constexpr int kQuadOffset = 0;
INLINE Reg add_quad_products(Reg a, Reg b, Reg c) {
  return Reg(vdotq_s32(int32x4_t(c), int8x16_t(a), int8x16_t(b)));
}
#endif
