// Order of roundings: each function reduces its argument, then evaluates a Taylor series in f64 by Horner's
// rule from the highest term, with a separate rounding for every multiplication, division and addition.
// Rotary frequencies and angles are rounded to f32 where the checkpoints' training code rounds them.
#include "scalar.h"

namespace isobatch {
namespace {

constexpr double kLn2 = 0.6931471805599453, kSqrt2 = 1.4142135623730951;
// pi/2 in two parts. The first has 29 bits, so its product with a quadrant count below 2^24 is exact.
constexpr double kHalfPiHigh = 0x1.921fb54p0, kHalfPiLow = 0x1.10b4611a62633p-30;

double nearest_integer(double x) { return x + 0x1.8p52 - 0x1.8p52; }

double exp64(double x) {
  const double n = nearest_integer(x / kLn2), r = x - n * kLn2;
  double sum = 1;
  for (int term = 14; term > 0; term--) sum = 1 + sum * r / term;
  return sum * __builtin_bit_cast(double, uint64_t(int64_t(n) + 1023) << 52);
}

void cosine_and_sine(double x, float& cosine, float& sine) {
  const double n = nearest_integer(x * (1 / kHalfPiHigh));
  const double r = x - n * kHalfPiHigh - n * kHalfPiLow, r2 = r * r;
  double c = 1, s = 1;
  for (int term = 12; term > 0; term -= 2) {
    c = 1 - c * r2 * (1.0 / (term * (term - 1)));
    s = 1 - s * r2 * (1.0 / (term * (term + 1)));
  }
  s *= r;
  const double turns[4] = {c, -s, -c, s};
  cosine = float(turns[int64_t(n) & 3]);
  sine = float(turns[(int64_t(n) + 3) & 3]);
}

}  // namespace

double log64(double x) {
  const uint64_t bits = __builtin_bit_cast(uint64_t, x);
  int exponent = int(bits >> 52) - 1023;
  double m = __builtin_bit_cast(double, (bits & 0xfffffffffffff) | 0x3ff0000000000000);
  if (m > kSqrt2) m /= 2, exponent++;
  const double z = (m - 1) / (m + 1);  // log m = 2 atanh z
  double sum = 0;
  for (int term = 21; term > 0; term -= 2) sum = sum * (z * z) + 1.0 / term;
  return exponent * kLn2 + 2 * z * sum;
}

void rotary_frequencies(double base, int head_dim, float* out) {
  FloatMode mode;
  for (int i = 0; i < head_dim / 2; i++) {
    out[i] = 1 / float(exp64(log64(base) * (float(2 * i) / float(head_dim))));
  }
}

void rotary_table(Threads& threads, const int32_t* positions, int rows, const float* frequencies, int half,
                  float* out) {
  threads.for_rows(rows, half * 32, [&](int64_t row) {
    float* table = out + row * 2 * half;
    for (int i = 0; i < half; i++) {
      cosine_and_sine(float(positions[row]) * frequencies[i], table[i], table[half + i]);
    }
  });
}

}  // namespace isobatch
