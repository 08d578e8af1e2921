// Bounded int8: rows whose scales leave room to add products in 16 bits.
//
// Without VNNI, x86 multiplies bytes at full rate only as unsigned times signed, with each pair of products
// added in 16 bits, saturating. Two limits make that exact, and then eight such results can be added before
// they are widened:
//
//   A weight is at most kMostWeight in size, so adding that leaves it unsigned. Two neighbouring activations
//   add up to at most kMostPair. No pair of products then saturates.
//
//   A half is the 16 numbers of a group of 32 that meet in one 16-bit sum: those whose place has bit 1 clear,
//   or set. Halves have a limited Euclidean norm, so by Cauchy and Schwarz their product fits 16 bits,
//   however the sum wraps on the way.
//
// Mixed rows are nearly Gaussian, and meet both limits with a scale about a fifth coarser than plain int8's.
// Every other unit takes them as any int8.
#pragma once

namespace isobatch::bounded {

constexpr int kGroupSteps = 8, kGroupInputs = 32;
constexpr int kMostWeight = 112, kMostPair = 146;
constexpr int kWeightNorm = 184, kActivationNorm = 178;

static_assert(2 * kMostWeight * kMostPair < 1 << 15 && kWeightNorm * kActivationNorm < 1 << 15);

}  // namespace isobatch::bounded
