// The variants of a build from modelled_variant.cpp, in place of variants.cpp.
#include "kernels.h"

namespace isobatch {

// clang-format off
namespace amx { extern const Variant variant; }
namespace avx512 { extern const Variant variant; }
namespace avx512vnni { extern const Variant variant; }
namespace avx512bf16 { extern const Variant variant; }
// clang-format on

std::vector<const Variant*> supported_variants() {
  return {&amx::variant, &avx512bf16::variant, &avx512vnni::variant, &avx512::variant};
}

}  // namespace isobatch
