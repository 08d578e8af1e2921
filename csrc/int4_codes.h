// 4.25-bit weights that stand for int8 ones: a weight is a level times a multiplier.
//
// Each half of a group, as bounded.h has them, is 16 inputs of one channel with one multiplier. Its products
// with bytes fit 16 bits before that is applied, and level * multiplier fits a byte, so every unit reaches
// the same exact sum.
//
// A strip is a run of blocks of 128 inputs, of which the last may have only 64. A block is a line of
// multipliers, with the code for half h of group g in bits 16h + 4g of a channel's word, and then four lines
// for each group. Those are the lines of int8 with two steps in each: the earlier in the low nibbles.
#pragma once

#include <cstdint>

#include "bounded.h"

namespace isobatch::int4 {

using bounded::kGroupInputs, bounded::kGroupSteps;
constexpr int kGroupLines = kGroupSteps / 2, kBlockGroups = 4, kBlockLines = 1 + kGroupLines * kBlockGroups;

// Found by a local search on Gaussian rows, which is what mixing leaves. The relative RMS error is 0.070.
alignas(16) constexpr int8_t kLevels[16] = {0, 1, 2, 3, 4, 5, 7, 9, -10, -7, -6, -5, -4, -3, -2, -1};
alignas(16) constexpr int8_t kMultipliers[16] = {5,  6,  7,  8,  9,  10,  11,  12,
                                                 -5, -6, -7, -8, -9, -10, -11, -12};
// Of a half's levels of one sign, added up. Times 255, it fits 16 bits.
constexpr int kMostLevels = 128;

constexpr int lines_for(int steps) {
  return steps / 2 + (steps / kGroupSteps + kBlockGroups - 1) / kBlockGroups;
}
constexpr int multiplier_line(unsigned group) { return group / kBlockGroups * kBlockLines; }
constexpr int level_line(unsigned group) {
  return multiplier_line(group) + 1 + group % kBlockGroups * kGroupLines;
}

struct Encoded {
  int32_t total;  // of the weights that the codes stand for
  float gain;     // for the channel's scale. Rounding alone shrinks a row by about 0.6%.
};

// Writes a channel's word of each line.
Encoded encode(const int8_t* weights, int steps, uint32_t* words);

}  // namespace isobatch::int4
