// 64-bit ARM: 32 registers of 4 lanes. BFDOT rounds differently from the bf16 rule, so it is not used.
#ifdef __aarch64__
#include "prelude.h"

namespace isobatch::neon {

constexpr char kName[] = "neon";
constexpr int kLanes = 4, kAccumulators = 20;
using Reg = float __attribute__((vector_size(16)));

INLINE Reg splat(float x) { return vdupq_n_f32(x); }
INLINE Reg fma(Reg a, Reg b, Reg c) { return vfmaq_f32(c, a, b); }
INLINE Reg add_exact_product(Reg a, Reg b, Reg c) { return fma(a, b, c); }

#include "../ops/all.h"

}  // namespace isobatch::neon
#endif
