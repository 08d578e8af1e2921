// AVX-512 with the byte dot product, as in Cascade Lake and Ice Lake.
#ifdef __x86_64__
#include "prelude.h"

BEGIN_TARGET("avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")
namespace isobatch::avx512vnni {

constexpr char kName[] = "avx512vnni";
#define HAS_QUAD_DOT
#include "avx512.h"

#include "../ops/all.h"

}  // namespace isobatch::avx512vnni
END_TARGET
#endif
