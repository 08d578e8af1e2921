// Rounding int8 weights to int4. A half takes the multiplier with the least squared error, and a weight the
// nearest level. Ties go to the lower code. It is all integers, so every CPU makes the same choice. The
// gain is one f32 division of two exact sums, each rounded once.
#include "int4_codes.h"

#include <algorithm>
#include <cstdlib>

namespace isobatch::int4 {
namespace {

constexpr int kHalf = kGroupInputs / 2;

// Of each weight under each multiplier, so that a half tries all sixteen in one vector sum.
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
        errors[uint8_t(weight)][m] = std::min(miss(*best) * miss(*best), UINT16_MAX / kHalf);
      }
    }
  }
};

// The place of a half's weight i in its group, less 2 for the second half.
constexpr int place_of(int i) { return i / 2 * 4 + i % 2; }

// Only a half of nearly equal weights passes kMostLevels. Its outermost levels then move in, from the first.
void limit_levels(uint8_t (&codes)[kHalf]) {
  int sums[2] = {};
  for (uint8_t code : codes) sums[kLevels[code] < 0] += std::abs(kLevels[code]);
  for (uint8_t& code : codes) {
    const int level = kLevels[code];
    if (sums[level < 0] <= kMostLevels || std::abs(level) <= kMostLevels / kHalf) continue;
    code += level < 0 ? 1 : -1;
    sums[level < 0] -= std::abs(level - kLevels[code]);
  }
}

}  // namespace

Encoded encode(const int8_t* weights, int steps, uint32_t* words) {
  static const Nearest nearest;
  int32_t total = 0;
  int64_t wanted = 0, reached = 0;  // the products of the row with itself, and with its rounding
  std::fill_n(words, lines_for(steps), 0);
  for (int index = 0; index < 2 * steps / kGroupSteps; index++) {
    const int group = index / 2, half = index % 2;
    const int8_t* own = weights + group * kGroupInputs + 2 * half;
    Errors errors = {};
    for (int i = 0; i < kHalf; i++) errors += nearest.errors[uint8_t(own[place_of(i)])];
    uint32_t best = UINT32_MAX;
    for (uint32_t m = 0; m < 16; m++) best = std::min(best, uint32_t(errors[m]) << 4 | m);
    const uint32_t m = best & 15;
    words[multiplier_line(group)] |= m << (16 * half + group % kBlockGroups * 4);
    uint8_t codes[kHalf];
    int sizes = 0, levels = 0, products = 0, squares = 0;
    for (int i = 0; i < kHalf; i++)
      codes[i] = nearest.codes[m][uint8_t(own[place_of(i)])], sizes += std::abs(kLevels[codes[i]]);
    if (sizes > kMostLevels) limit_levels(codes);
    uint32_t lines[kGroupLines] = {};
#pragma GCC unroll 16
    for (int i = 0; i < kHalf; i++) {
      const int level = kLevels[codes[i]], weight = own[place_of(i)];
      lines[i / 4] |= codes[i] << (i % 2 * 8 + i / 2 % 2 * 4);
      levels += level, products += level * weight, squares += weight * weight;
    }
    for (int i = 0; i < kGroupLines; i++) words[level_line(group) + i] |= lines[i] << 16 * half;
    total += levels * kMultipliers[m], reached += products * kMultipliers[m], wanted += squares;
  }
  return {total, reached ? float(wanted) / float(reached) : 1};
}

}  // namespace isobatch::int4
