// AVX-512 with Intel's matrix unit, which serves int8 only: it sums bf16 in another order than ours.
// bf16 takes two FMAs a step, since these CPUs run vdpbf16ps at half the rate of those.
#if defined(__x86_64__) && defined(__linux__)
#include "prelude.h"

BEGIN_TARGET("avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")
namespace isobatch::amx {

constexpr char kName[] = "amx";
#define HAS_QUAD_DOT
#include "avx512.h"

// Two bands of `height` rows against two strips. Tiles 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7
// the weights. This is assembly because GCC's intrinsics do not declare the memory that they read.
#define HAS_MATRIX_UNIT
struct MatrixUnit {
  static constexpr int kMostHeight = 16, kSteps = 16;
  static constexpr int kOperations = 4 * 2 * kMostHeight * kSteps * sizeof(Line);  // in one `add` or `spin`

  const int height;

  explicit MatrixUnit(int height) : height(height) {
    alignas(64) uint8_t shapes[64] = {1};
    for (int tile = 0; tile < 8; tile++)
      shapes[16 + 2 * tile] = sizeof(Line), shapes[48 + tile] = tile < 6 ? height : kSteps;
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  // Tiles in use would add 8 KB to every switch of threads.
  ~MatrixUnit() { asm volatile("tilerelease"); }

  // AddressSanitizer does not see into assembly, so it is shown both ends of a tile.
  static INLINE void touch(const void* first, int64_t stride, int rows) {
#ifdef __SANITIZE_ADDRESS__
    const volatile char* bytes = static_cast<const char*>(first);
    (void)bytes[0], (void)bytes[(rows - 1) * stride + sizeof(Line) - 1];
#endif
  }

  INLINE void clear() const {
    asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
  }

  // Takes kSteps steps. The weights' loads are marked as streaming, so that the rows stay in L1.
  INLINE void add(const void* upper, const void* lower, int64_t stride, const Line* left,
                  const Line* right) const {
    touch(upper, stride, height), touch(lower, stride, height);
    touch(left, sizeof(Line), kSteps), touch(right, sizeof(Line), kSteps);
    asm volatile(
        "tileloadd (%0,%2), %%tmm4; tileloaddt1 (%3,%5), %%tmm6; tdpbusd %%tmm6, %%tmm4, %%tmm0;"
        "tileloaddt1 (%4,%5), %%tmm7; tdpbusd %%tmm7, %%tmm4, %%tmm1;"
        "tileloadd (%1,%2), %%tmm5; tdpbusd %%tmm6, %%tmm5, %%tmm2; tdpbusd %%tmm7, %%tmm5, %%tmm3"
        :
        : "r"(upper), "r"(lower), "r"(stride), "r"(left), "r"(right), "r"(sizeof(Line))
        : "memory");
  }

  INLINE void store(void* upper, void* lower, int64_t stride) const {
    asm volatile(
        "tilestored %%tmm0, (%0,%2); tilestored %%tmm1, 64(%0,%2);"
        "tilestored %%tmm2, (%1,%2); tilestored %%tmm3, 64(%1,%2)"
        :
        : "r"(upper), "r"(lower), "r"(stride)
        : "memory");
  }

  // Adds the products of whatever the tiles hold.
  INLINE void spin() const {
    asm volatile(
        "tdpbusd %tmm6, %tmm4, %tmm0; tdpbusd %tmm7, %tmm4, %tmm1;"
        "tdpbusd %tmm6, %tmm5, %tmm2; tdpbusd %tmm7, %tmm5, %tmm3");
  }
};

#include "../ops/all.h"

}  // namespace isobatch::amx
END_TARGET
#endif
