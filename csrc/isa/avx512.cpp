// AVX-512 as in Skylake: F, BW, DQ and VL.
#ifdef __x86_64__
#include "prelude.h"

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")
namespace isobatch::avx512 {

constexpr char kName[] = "avx512";
#include "avx512.h"

#include "../ops/all.h"

}  // namespace isobatch::avx512
END_TARGET
#endif
