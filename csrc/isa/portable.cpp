// Any 64-bit CPU, through the compiler's generic vectors. The other variants are checked against this one.
#include "prelude.h"

namespace isobatch::portable {

constexpr char kName[] = "portable";
constexpr int kLanes = 4, kAccumulators = 12;
using Reg = float __attribute__((vector_size(16)));

INLINE Reg splat(float x) { return Reg{x, x, x, x}; }

// IEEE 754 fixes the result of a fused multiply-add, so the C library's is the same everywhere.
INLINE Reg fma(Reg a, Reg b, Reg c) {
  UNROLL for (int i = 0; i < kLanes; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

// a * b + c where the product is exact, so that fusing makes no difference.
INLINE Reg add_exact_product(Reg a, Reg b, Reg c) { return a * b + c; }

// Each lane of a and b holds two 16-bit integers of at most 127. Adds both products to the 32-bit lane of c.
INLINE Reg add_short_products(Reg a, Reg b, Reg c) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Words = int32_t __attribute__((vector_size(16)));
  using UnsignedWords = uint32_t __attribute__((vector_size(16)));
  const Words products = Words(Shorts(a) * Shorts(b));
  return Reg(Words(c) + (products >> 16) + (Words(UnsignedWords(products) << 16) >> 16));
}

// Sixteen bytes, in every 128 bits of a register.
INLINE Reg byte_table(const int8_t* table) {
  Reg bytes;
  std::memcpy(&bytes, table, sizeof bytes);
  return bytes;
}

// Each byte of `indices` is below 16, and picks one from the same 128 bits of `table`.
INLINE Reg look_up(Reg table, Reg indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes from = Bytes(table), bytes = Bytes(indices);
  for (int i = 0; i < 16; i++) bytes[i] = from[bytes[i]];
  return Reg(bytes);
}

#include "../ops/all.h"

}  // namespace isobatch::portable
