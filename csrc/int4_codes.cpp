// Rounding int8 weights to int4. A group takes the multiplier with the least squared error, and a weight the
// nearest level. Ties go to the lower code. It is all integers, so every CPU makes the same choice. The
// gain is one f32 division of two exact sums, each rounded once.
#include "int4_codes.h"

#include <algorithm>
#include <cstdlib>

namespace isobatch::int4 {
namespace {

// Of each weight under each multiplier, so that a group tries all sixteen in one vector sum.
using Errors = uint16_t __attribute__((vector_size(32)));

struct Nearest {
  Errors errors[256];
  uint8_t codes[16][256];

  Nearest() {
    for (int weight = -128; weight < 128; weight++) {
      for (int m = 0; m < 16; m++) {
        const auto miss = [&](int8_t level) { return std::abs(weight - level * kMultipliers[m]); };
        const int8_t* best =
            std::min_element(kLevels, kLevels + 16, [&](int8_t a, int8_t b) { return miss(a) < miss(b); });
        codes[m][uint8_t(weight)] = uint8_t(best - kLevels);
        errors[uint8_t(weight)][m] = std::min(miss(*best) * miss(*best), UINT16_MAX / kGroupInputs);
      }
    }
  }
};

}  // namespace

Encoded encode(const int8_t* weights, int steps, uint32_t* words) {
  static const Nearest nearest;
  int32_t total = 0;
  int64_t wanted = 0, reached = 0;  // the products of the row with itself, and with its rounding
  std::fill_n(words, lines_for(steps), 0);
  for (int group = 0; group < steps / kGroupSteps; group++, weights += kGroupInputs) {
    Errors errors = {};
    for (int i = 0; i < kGroupInputs; i++) errors += nearest.errors[uint8_t(weights[i])];
    uint32_t best = UINT32_MAX;
    for (uint32_t m = 0; m < 16; m++) best = std::min(best, uint32_t(errors[m]) << 4 | m);
    const uint32_t m = best & 15;
    words[multiplier_line(group)] |= m << group % kBlockGroups * 4;
    uint32_t lines[2] = {};
    int levels = 0, products = 0;
#pragma GCC unroll 16
    for (int i = 0; i < kGroupInputs; i++) {
      const uint32_t code = nearest.codes[m][uint8_t(weights[i])];
      lines[i / 8] |= code << (i % 4 * 8 + i / 4 % 2 * 4);
      levels += kLevels[code], products += kLevels[code] * weights[i], wanted += weights[i] * weights[i];
    }
    std::copy_n(lines, 2, words + level_line(group));
    total += levels * kMultipliers[m], reached += products * kMultipliers[m];
  }
  return {total, reached ? float(wanted) / float(reached) : 1};
}

}  // namespace isobatch::int4
