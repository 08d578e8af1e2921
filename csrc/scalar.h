// Scalar mathematics without libm, whose last bits differ between systems.
#pragma once

#include <cstdint>

#include "threads.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed pairs assume a little-endian CPU");
static_assert(__FLT_EVAL_METHOD__ == 0, "excess precision would change the bits");
#ifdef __FAST_MATH__
#error "-ffast-math would change the bits"
#endif

namespace isobatch {

constexpr uint32_t to_bits(float x) { return __builtin_bit_cast(uint32_t, x); }
constexpr float from_bits(uint32_t x) { return __builtin_bit_cast(float, x); }

// SplitMix64's output function (Steele, Lea and Flood, 2014).
constexpr uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The natural logarithm of a positive normal number.
double log64(double x);

// out[i] = 1 / base^(2i / head_dim), for i below head_dim / 2.
void rotary_frequencies(double base, int head_dim, float* out);

// out[row] = the cosines, then the sines, of positions[row] * frequencies.
void rotary_table(Threads&, const int32_t* positions, int rows, const float* frequencies, int half,
                  float* out);

}  // namespace isobatch
