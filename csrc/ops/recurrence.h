// The recurrences of Mamba-2 and of the gated delta rule. Each head's state S maps a key to a value.
//
// Tokens are taken one at a time in prefill too: a chunked scan would round by where its chunks begin.
// Order of summation, for a token with step = softplus(its own + bias) and a = exp(-exp(log rate) * step):
//   u = v * step, or with the delta rule fma(-a, k . S, v) * sigmoid(its second step)
//   S[n] = fma(S[n], a, k[n] * u), for each n of the key
//   out = fma(skip, v, q . S)
// Both products with S are chains of FMAs from +0 along n, with one value in each lane.

// One head's share of a run's first row. The next row's is `width`, `heads` or `out_width` further on.
struct HeadRows {
  const float *value, *key, *query, *decay, *strength;
  float* out;
};

template <bool kCorrects>
void recur_columns(const Recurrence& shape, HeadRows at, int rows, int columns, float skip, const float* from,
                   float* state) {
  constexpr int kWide = kStateColumns / kLanes;
  const int64_t width = shape.row_width(), depth = shape.key_dim;
  Reg known[kWide] = {};
  for (int64_t n = 0; kCorrects && n < depth; n++) {
    UNROLL for (int c = 0; c < kWide; c++) {
      known[c] = fma(splat(at.key[n]), load(from + n * kStateColumns + c * kLanes), known[c]);
    }
  }
  for (int t = 0; t < rows; t++, from = state) {
    const Reg decay = splat(*at.decay);
    Reg update[kWide], sums[kWide];
    UNROLL for (int c = 0; c < kWide; c++) {
      const Reg value = load(at.value + c * kLanes, columns - c * kLanes);
      update[c] = (kCorrects ? fma(-decay, known[c], value) : value) * *at.strength;
      known[c] = sums[c] = Reg{};
    }
    // The next token's k . S is taken in this token's pass over the state.
    const float* next = at.key + (t + 1 < rows ? width : 0);
    for (int64_t n = 0; n < depth; n++) {
      const Reg key = splat(at.key[n]), query = splat(at.query[n]), next_key = splat(next[n]);
      UNROLL for (int c = 0; c < kWide; c++) {
        const Reg cell = fma(load(from + n * kStateColumns + c * kLanes), decay, key * update[c]);
        store(state + n * kStateColumns + c * kLanes, cell);
        sums[c] = fma(query, cell, sums[c]);
        if constexpr (kCorrects) known[c] = fma(next_key, cell, known[c]);
      }
    }
    UNROLL for (int c = 0; c < kWide; c++) {
      const int left = columns - c * kLanes;
      store(at.out + c * kLanes, fma(splat(skip), load(at.value + c * kLanes, left), sums[c]), left);
    }
    at = {at.value + width,          at.key + width,
          at.query + width,          at.decay + shape.heads,
          at.strength + shape.heads, at.out + shape.heads * shape.value_dim};
  }
}

void recur(Threads& threads, const float* x, const float* steps, const Recurrence& shape, Slots slots,
           const Runs& runs, float* out) {
  const int heads = shape.heads;
  const Scratch memory((2 * int64_t(runs.rows) * heads + 1) * sizeof(float));
  float *decays = memory.as<float>(), *strengths = decays + int64_t(runs.rows) * heads;
  threads.for_rows(runs.rows, 16 * heads, [&](int64_t row) {
    const float* own = steps + row * heads * (shape.corrects ? 2 : 1);
    for (int h = 0; h < heads; h += kLanes) {
      const int left = heads - h;
      const Reg step = softplus(load(own + h, left) + load(shape.constants + heads + h, left));
      store(decays + row * heads + h, exp(-exp(load(shape.constants + h, left)) * step), left);
      store(strengths + row * heads + h, shape.corrects ? sigmoid(load(own + heads + h, left)) : step, left);
    }
  });
  for (const std::vector<Run>& wave : runs.waves) {
    threads.run(int(wave.size()) * heads, [&](int task) {
      const Run& run = wave[task / heads];
      const int64_t head = task % heads, row = run.first_row, place = row * heads + head;
      const float* values = x + row * shape.row_width();
      const float* key = values + heads * shape.value_dim + head / (heads / shape.key_heads) * shape.key_dim;
      for (int first = 0; first < shape.value_dim; first += kStateColumns) {
        const int64_t offset = head * shape.head_floats() + first * shape.key_dim;
        float* state = slots[run.target] + offset;
        // Overwritten, not multiplied by zero, which would keep the NaN of the slot's last owner.
        if (run.source < 0) std::fill_n(state, kStateColumns * shape.key_dim, 0.0f);
        const HeadRows rows = {values + head * shape.value_dim + first,
                               key,
                               key + shape.key_heads * shape.key_dim,
                               decays + place,
                               strengths + place,
                               out + place * shape.value_dim + first};
        (shape.corrects ? recur_columns<true>
                        : recur_columns<false>)(shape, rows, run.rows, shape.value_dim - first,
                                                shape.constants[2 * heads + head],
                                                run.source < 0 ? state : slots[run.source] + offset, state);
      }
    });
  }
}
