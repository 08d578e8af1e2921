// 64-bit ARM with the byte dot product.
#ifdef __aarch64__
#include "prelude.h"

#ifdef __clang__
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace isobatch::neondot {

constexpr char kName[] = "neondot";
#include "neon.h"

#define HAS_QUAD_DOT
constexpr int kQuadOffset = 0;
INLINE Reg add_quad_products(Reg a, Reg b, Reg c) {
  return Reg(vdotq_s32(int32x4_t(c), int8x16_t(a), int8x16_t(b)));
}

#include "../ops/all.h"

}  // namespace isobatch::neondot
END_TARGET
#endif
