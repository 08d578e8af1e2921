// The orthogonal map that spreads a row's outliers before it is rounded to 8 bits.
//
// First each block of the row has its signs flipped, and is multiplied by a Hadamard matrix. Plain int8 stops
// there, so one block can still be far larger than the rest. The other formats go on to mix across blocks:
// over the first 2^n of them, and then, if any are left, over the last 2^n. Each such window flips signs
// again, multiplies by 2^(-n/2), and applies butterflies at distances of 1, 2, 4 and more blocks.
#pragma once

#include <algorithm>
#include <cstdint>

#include "scalar.h"

namespace isobatch {

// Rows are padded to the smallest of these, and mixed in the largest block that then divides them.
constexpr int kSmallestMix = 64, kLargestMix = 256;

constexpr int mix_block(int size, int smallest = kSmallestMix) {
  const int padded = (size + smallest - 1) / smallest * smallest;
  return std::min(padded & -padded, smallest * (kLargestMix / kSmallestMix));
}

// Fixed and random, so that a row's mean does not gather in one channel.
struct Signs {
  static constexpr int kCount = 1024;
  alignas(64) uint32_t bits[kCount] = {};

  constexpr Signs() {
    for (int i = 0; i < kCount; i++) bits[i] = uint32_t(mix(i) >> 63) << 31;
  }
};
inline constexpr Signs kSigns;

struct Windows {
  int block, blocks, length;  // `length` is in blocks
  int count;
  float gain;

  explicit Windows(int size)
      : block(mix_block(size)),
        blocks((size + block - 1) / block),
        length(1 << (31 - __builtin_clz(blocks))),
        count((length > 1) + (length < blocks)),
        gain(1 / __builtin_sqrtf(float(length))) {}

  // The window's first element.
  int start(int window) const { return window * (blocks - length) * block; }
  // Of the window's block `index`.
  const uint32_t* signs(int window, int index) const {
    return kSigns.bits + (2 * index + window + 1) % 47 * 16;
  }
};

}  // namespace isobatch
