// One of the AVX-512 variants, over software models of its instructions, so that any CPU can test its code.
// The compiler's options define NAME and the variant's HAS_ macros.
#include <cassert>
#include <cstdlib>

#include "isa/prelude.h"

// Nothing here needs to be fast but the compiler.
#undef INLINE
#define INLINE inline
#undef UNROLL
#define UNROLL
#define TEXT(name) #name
#define NAME_OF(name) TEXT(name)

namespace isobatch::NAME {

constexpr char kName[] = NAME_OF(NAME);

// A register as numbers of one type.
template <class T>
struct Lanes {
  using Reg = float __attribute__((vector_size(64)));
  T lanes[64 / sizeof(T)];

  Lanes(Reg x) { std::memcpy(lanes, &x, 64); }
  T operator[](int i) const { return lanes[i]; }

  template <class Each>
  static Reg of(const Each& each) {
    T lanes[64 / sizeof(T)];
    for (size_t i = 0; i < std::size(lanes); i++) lanes[i] = T(each(int(i)));
    return __builtin_bit_cast(Reg, lanes);
  }
};

// The bf16 instructions read and write denormals as zeros.
inline float flushed(float x) { return to_bits(x) & 0x7f800000 ? x : from_bits(to_bits(x) & 0x80000000); }
inline float add_bf16(uint32_t a, uint32_t b, float sum) {
  return flushed(__builtin_fmaf(flushed(from_bits(a << 16)), flushed(from_bits(b << 16)), flushed(sum)));
}

#define MODELLED
// clang-format off
#include "avx512_model.h"
#include "amx_model.h"
#include "ops/all.h"
// clang-format on

}  // namespace isobatch::NAME
