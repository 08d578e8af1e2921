// Log probabilities of chosen tokens: (logit - max) - log(sum(exp(logit - max))). NaN for a row out of range.
//
// Order of summation: each run of 512 logits is summed in the 16 lanes of vector.h, and the runs are added in
// f64 from left to right, so that a long tail of small terms is not lost. The log is rounded once to f32.

float log_sum(const float* logits, int vocab, float maximum) {
  constexpr int kRun = 512;
  double sum = 0;
  for (int start = 0; start < vocab; start += kRun) {
    Sums run = {};
    for (int i = start; i < std::min(vocab, start + kRun); i += kStrip) {
      UNROLL for (int r = 0; r < kRegs; r++) {
        run.regs[r] += exp(load(logits + i + r * kLanes, vocab - i - r * kLanes, -kInfinity) - maximum);
      }
    }
    sum += total(run);
  }
  return float(log64(sum));
}

void score(Threads& threads, const float* logits, int vocab, const int32_t* rows, const int32_t* tokens,
           int count, const Scores& out) {
  threads.for_rows(count, vocab, [&](int64_t i) {
    const float* row = logits + int64_t(rows[i]) * vocab;
    const bool usable = in_range(row, vocab);
    const float maximum = usable ? largest(row, vocab) : kNan;
    const float offset = usable ? log_sum(row, vocab, maximum) : kNan;
    out.logprobs[i] = row[tokens[i]] - maximum - offset + 0.0f;
    int32_t* top = out.top_tokens + i * out.top;
    top_indices(row, vocab, out.top, top);
    for (int j = 0; j < out.top; j++)
      out.top_logprobs[i * out.top + j] = row[top[j]] - maximum - offset + 0.0f;
  });
}
