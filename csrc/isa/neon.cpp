// Any 64-bit ARM.
#ifdef __aarch64__
#include "prelude.h"

namespace isobatch::neon {

constexpr char kName[] = "neon";
#include "neon.h"

#include "../ops/all.h"

}  // namespace isobatch::neon
#endif
