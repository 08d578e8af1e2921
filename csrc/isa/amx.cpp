// AVX-512 with Intel's matrix unit, for int8 and blocked bf16. Plain bf16 takes two FMAs a step, since these
// CPUs run vdpbf16ps at half the rate of those.
#if defined(__x86_64__) && defined(__linux__)
#include "prelude.h"

BEGIN_TARGET("avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")
namespace isobatch::amx {

constexpr char kName[] = "amx";
#define HAS_QUAD_DOT
#include "avx512.h"

// One instruction each. This is assembly because GCC's intrinsics do not declare the memory that they read.
#define HAS_MATRIX_UNIT
INLINE void configure_tiles(const uint8_t (&shapes)[64]) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
INLINE void stream_tile(const void* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
INLINE void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

// The left bytes are unsigned.
template <int kSums, int kLeft, int kRight>
INLINE void add_byte_tiles() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

template <int kSums, int kLeft, int kRight>
INLINE void add_bf16_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

#include "../ops/all.h"

}  // namespace isobatch::amx
END_TARGET
#endif
