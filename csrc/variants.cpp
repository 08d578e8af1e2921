#include "kernels.h"

namespace isobatch {

// clang-format off
namespace portable { extern const Variant variant; }
namespace neon { extern const Variant variant; }
namespace avx2 { extern const Variant variant; }
namespace avx512 { extern const Variant variant; }
namespace avx512bf16 { extern const Variant variant; }
// clang-format on

std::vector<const Variant*> supported_variants() {
  std::vector<const Variant*> found;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f");
  if (has_avx512 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bf16")) {
    found.push_back(&avx512bf16::variant);
  }
  if (has_avx512) found.push_back(&avx512::variant);
  if (has_avx2) found.push_back(&avx2::variant);
#elif defined(__aarch64__)
  found.push_back(&neon::variant);
#endif
  found.push_back(&portable::variant);
  return found;
}

}  // namespace isobatch
