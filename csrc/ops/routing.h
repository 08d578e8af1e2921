// Choosing each row's experts, and adding up what they return.
//
// Order of summation: choices run from the highest rank down, the lower expert first among equals. A sum over
// the chosen experts adds them in that order, and so does `combine`, with one FMA each. A sum over all
// experts adds them in their own order. A weight is (its share / that sum) * scale.

// Rules out the experts of all but the best groups. A group is as good as its best logit, or two sigmoids.
void keep_best_groups(float* ranks, int experts, const Routing& routing) {
  const int size = experts / routing.groups;
  std::vector<float> merits(routing.groups);
  std::vector<int32_t> order(routing.groups);
  for (int group = 0; group < routing.groups; group++) {
    const float* own = ranks + group * size;
    int32_t best[2];
    top_indices(own, size, std::min(size, 2), best);
    merits[group] = routing.sigmoid && size > 1 ? own[best[0]] + own[best[1]] : own[best[0]];
  }
  top_indices(merits.data(), routing.groups, routing.groups, order.data());
  for (int i = routing.kept_groups; i < routing.groups; i++)
    std::fill_n(ranks + order[i] * size, size, -kInfinity);
}

void route(Threads& threads, const float* logits, int rows, int experts, const Routing& routing,
           int32_t* choices, float* weights) {
  const int top_k = routing.top_k;
  threads.for_rows(rows, experts * 16, [&](int64_t row) {
    static thread_local std::vector<float> memory;
    memory.resize(2 * round_up(experts, kStrip));
    float *ranks = memory.data(), *shares = ranks + memory.size() / 2;
    const float* scores = logits + row * experts;
    int32_t* chosen = choices + row * top_k;
    std::copy_n(scores, experts, ranks);
    for (int i = 0; routing.sigmoid && i < experts; i += kLanes) {
      const Reg share = sigmoid(load(scores + i, experts - i));
      store(shares + i, share);
      store(ranks + i, routing.bias ? share + load(routing.bias + i, experts - i) : share);
    }
    if (routing.kept_groups < routing.groups) keep_best_groups(ranks, experts, routing);
    top_indices(ranks, experts, top_k, chosen);
    for (int i = 0; !routing.sigmoid && i < experts; i += kLanes) {
      store(shares + i, exp(load(scores + i, experts - i) - scores[chosen[0]]));
    }
    float sum = 0;
    for (int s = 0; routing.normalise && s < top_k; s++) sum += shares[chosen[s]];
    for (int i = 0; !routing.normalise && !routing.sigmoid && i < experts; i++) sum += shares[i];
    if (routing.sigmoid) sum = routing.normalise ? sum + 1e-20f : 1;
    for (int s = 0; s < top_k; s++) weights[row * top_k + s] = shares[chosen[s]] / sum * routing.scale;
  });
}

void combine(Threads& threads, const float* outputs, const float* weights, int rows, int top_k, int width,
             float* out) {
  threads.for_rows(rows, int64_t(top_k) * width, [&](int64_t row) {
    for (int i = 0; i < width; i += kLanes) {
      Reg sum = {};
      for (int64_t pair = row * top_k; pair < (row + 1) * top_k; pair++) {
        sum = fma(splat(weights[pair]), load(outputs + pair * width + i, width - i), sum);
      }
      store(out + row * width + i, sum, width - i);
    }
  });
}
