// The primitives that both AVX-512 variants use: 32 registers of 16 lanes.

constexpr int kLanes = 16, kAccumulators = 24;
using Reg = float __attribute__((vector_size(64)));

INLINE Reg splat(float x) { return _mm512_set1_ps(x); }
INLINE Reg fma(Reg a, Reg b, Reg c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Reg add_exact_product(Reg a, Reg b, Reg c) { return fma(a, b, c); }
