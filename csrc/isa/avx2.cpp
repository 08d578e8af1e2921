// AVX2 with FMA: 16 registers of 8 lanes.
#ifdef __x86_64__
#include "prelude.h"

BEGIN_TARGET("avx2,fma")
namespace isobatch::avx2 {

constexpr char kName[] = "avx2";
constexpr int kLanes = 8, kAccumulators = 12;
using Reg = float __attribute__((vector_size(32)));

INLINE Reg splat(float x) { return _mm256_set1_ps(x); }
INLINE Reg fma(Reg a, Reg b, Reg c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Reg add_exact_product(Reg a, Reg b, Reg c) { return fma(a, b, c); }

#include "../ops/all.h"

}  // namespace isobatch::avx2
END_TARGET
#endif
