// 64-bit ARM with i8mm and BF16, as in Graviton 3 and Apple's M2.
#ifdef __aarch64__
#include "prelude.h"

#ifdef __clang__
BEGIN_TARGET("dotprod,i8mm,bf16")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm+bf16")
#endif
namespace isobatch::neoni8mm {

constexpr char kName[] = "neoni8mm";
#define HAS_QUAD_DOT
#define HAS_OCTET_DOT
#include "neon.h"

// a and b each hold two rows of eight signed bytes. Adds their four products to c, a's first row first.
INLINE Reg add_octet_products(Reg a, Reg b, Reg c) {
  return Reg(vmmlaq_s32(int32x4_t(c), int8x16_t(a), int8x16_t(b)));
}

// BFMLALT and BFMLALB are plain FMAs on one bf16 of each pair.
#define HAS_HALF_FMA
INLINE Reg add_odd_product(Reg a, Reg b, Reg c) { return vbfmlaltq_f32(c, bfloat16x8_t(a), bfloat16x8_t(b)); }
INLINE Reg add_even_product(Reg a, Reg b, Reg c) {
  return vbfmlalbq_f32(c, bfloat16x8_t(a), bfloat16x8_t(b));
}

#include "../ops/all.h"

}  // namespace isobatch::neoni8mm
END_TARGET
#endif
