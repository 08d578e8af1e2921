// AVX2 with the byte dot product, as in Intel's desktop CPUs since Alder Lake.
#ifdef __x86_64__
#include "prelude.h"

BEGIN_TARGET("avxvnni,avx2,fma")
namespace isobatch::avxvnni {

constexpr char kName[] = "avxvnni";
#include "avx2.h"

#define HAS_QUAD_DOT
constexpr int kQuadOffset = 128;  // the left bytes are unsigned
INLINE Reg add_quad_products(Reg a, Reg b, Reg c) {
  return Reg(_mm256_dpbusd_avx_epi32(__m256i(c), __m256i(a), __m256i(b)));
}

#include "../ops/all.h"

}  // namespace isobatch::avxvnni
END_TARGET
#endif
