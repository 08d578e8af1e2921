// Ranking and drawing tokens. After the penalties everything here is integer arithmetic, so no order matters.
#pragma once

#include <cstdint>

#include "kernels.h"

namespace isobatch {

// The indices of the `count` largest values, largest first, the lower index first among equals.
void top_indices(const float* values, int size, int count, int32_t* out);

bool adjusts_logits(const SamplingParams&);

// Applies, in this order: the bias, the repetition penalty, then l - (count * frequency + presence).
void adjust_logits(const SamplingParams&, float* logits);

// Applies top-k, top-p and min-p in that order, and draws from what is left.
// weights[i] is token i's probability relative to the likeliest token's.
int32_t sample_token(const SamplingParams&, const float* logits, const float* weights, int vocab);

}  // namespace isobatch
