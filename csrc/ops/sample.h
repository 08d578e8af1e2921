// Choosing the next token of each row; -1 for a row whose logits are out of range, or all forbidden.
//
// Order of roundings: the adjustments of selection.h, then weight = exp((logit - max) / temperature).
// Weights are summed only as integers. Temperature 0 takes the largest logit, the lowest token among equals.

// Sends the logits of the tokens whose bit is clear to minus infinity.
INLINE void forbid(float* logits, int vocab, const uint8_t* allowed) {
  Bits lane_bits;
  for (int lane = 0; lane < kLanes; lane++) lane_bits[lane] = 1u << lane;
  for (int i = 0; i < vocab; i += kLanes) {
    uint32_t word;
    std::memcpy(&word, allowed + i / 32 * 4, sizeof word);
    store(logits + i, (lane_bits & word >> i % 32) ? load(logits + i, vocab - i) : splat(-kInfinity),
          vocab - i);
  }
}

int32_t sample_row(const float* logits, int vocab, const SamplingParams& params) {
  if (!in_range(logits, vocab)) return -1;
  static thread_local std::vector<float> adjusted, weights;
  if (adjusts_logits(params) || params.allowed) {
    adjusted.assign(logits, logits + vocab);
    adjust_logits(params, adjusted.data());
    if (params.allowed) forbid(adjusted.data(), vocab, params.allowed);
    logits = adjusted.data();
  }
  const float maximum = largest(logits, vocab);
  if (maximum == -kInfinity) return -1;
  if (params.temperature == 0) return int32_t(std::find(logits, logits + vocab - 1, maximum) - logits);
  weights.resize(vocab);
  float* weight = weights.data();
  for (int i = 0; i < vocab; i += kLanes) {
    store(weight + i, exp((load(logits + i, vocab - i) - maximum) / params.temperature), vocab - i);
  }
  return sample_token(params, logits, weight, vocab);
}

void sample(Threads& threads, const float* logits, int vocab, const int32_t* rows,
            const std::vector<SamplingParams>& row_params, int32_t* tokens) {
  threads.for_rows(int(row_params.size()), vocab, [&](int64_t i) {
    tokens[i] = sample_row(logits + int64_t(rows[i]) * vocab, vocab, row_params[i]);
  });
}
