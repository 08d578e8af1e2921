// AVX-512 with BF16, whose dot product does two steps of the bf16 chain in one instruction.
#ifdef __x86_64__
#include "prelude.h"

BEGIN_TARGET("avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx2,fma")
namespace isobatch::avx512bf16 {

constexpr char kName[] = "avx512bf16";
#define HAS_QUAD_DOT
#include "avx512.h"

#define HAS_PAIR_DOT
// Each lane of a and b holds two bf16. Adds the odd product to c, then the even one.
INLINE Reg add_pair_products(Reg a, Reg b, Reg c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }

// Rounds to nearest even.
INLINE void store_bf16(uint16_t* to, Reg x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), (__m256i)_mm512_cvtneps_pbh(x));
}

#include "../ops/all.h"

}  // namespace isobatch::avx512bf16
END_TARGET
#endif
