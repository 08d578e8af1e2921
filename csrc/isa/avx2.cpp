// AVX2 with FMA.
#ifdef __x86_64__
#include "prelude.h"

BEGIN_TARGET("avx2,fma")
namespace isobatch::avx2 {

constexpr char kName[] = "avx2";
#include "avx2.h"

#include "../ops/all.h"

}  // namespace isobatch::avx2
END_TARGET
#endif
