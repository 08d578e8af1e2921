// Choosing each row's experts, and adding up what they return.
//
// Order of summation: slots run from the highest router logit down, the lower expert first among equals.
// The softmax over the chosen logits adds them in slot order, and so does `combine`, with one FMA a slot.

void route(Threads& threads, const float* logits, int rows, int experts, int slots, int32_t* choices,
           float* weights) {
  threads.for_rows(rows, experts * 16, [&](int64_t row) {
    const float* scores = logits + row * experts;
    int32_t* chosen = choices + row * slots;
    float* shares = weights + row * slots;
    top_indices(scores, experts, slots, chosen);
    for (int s = 0; s < slots; s++) shares[s] = scores[chosen[s]] - scores[chosen[0]];
    for (int s = 0; s < slots; s += kLanes) store(shares + s, exp(load(shares + s, slots - s)), slots - s);
    float sum = 0;
    for (int s = 0; s < slots; s++) sum += shares[s];
    for (int s = 0; s < slots; s++) shares[s] /= sum;
  });
}

void combine(Threads& threads, const float* outputs, const float* weights, int rows, int slots, int width,
             float* out) {
  threads.for_rows(rows, int64_t(slots) * width, [&](int64_t row) {
    for (int i = 0; i < width; i += kLanes) {
      Reg sum = {};
      for (int64_t pair = row * slots; pair < (row + 1) * slots; pair++) {
        sum = fma(splat(weights[pair]), load(outputs + pair * width + i, width - i), sum);
      }
      store(out + row * width + i, sum, width - i);
    }
  });
}
