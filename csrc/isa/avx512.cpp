// AVX-512 F, without bf16 instructions.
#ifdef __x86_64__
#include "prelude.h"

BEGIN_TARGET("avx512f,avx2,fma")
namespace isobatch::avx512 {

constexpr char kName[] = "avx512";
#include "avx512.h"

#include "../ops/all.h"

}  // namespace isobatch::avx512
END_TARGET
#endif
