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
#define HAS_QUAD_DOT
#include "neon.h"

#include "../ops/all.h"

}  // namespace isobatch::neondot
END_TARGET
#endif
