// Fused gated experts: out[row][slot] = down(silu(gate x) * up x), by the expert that the slot chose.
//
// Order of summation: each of the three products is that of product.h. silu(gate) * up is computed in f32
// and rounded once to the format. Slots are not summed here, so it cannot matter where an expert runs.

template <class F>
void experts_as(Threads& threads, const float* x, int rows, const int32_t* choices, int slots,
                const std::vector<Expert>& weights, float* out) {
  const int width = weights[0].gate_up.inputs, inner = weights[0].down.inputs, pairs = rows * slots;
  // Sort the (row, slot) pairs by expert, so that each expert's weights are read once.
  std::vector<int> next(weights.size()), pair_at(pairs), row_at(pairs);
  for (int pair = 0; pair < pairs; pair++) next[choices[pair]]++;
  std::vector<Group> gate_up, down;
  for (int expert = 0, first = 0; expert < int(weights.size()); expert++) {
    const int count = std::exchange(next[expert], first);
    if (count == 0) continue;
    gate_up.push_back({&weights[expert].gate_up, first, count});
    down.push_back({&weights[expert].down, first, count});
    first += count;
  }
  for (int row = 0, pair = 0; row < rows; row++) {
    for (int slot = 0; slot < slots; slot++, pair++) {
      const int at = next[choices[pair]]++;
      pair_at[at] = pair;
      row_at[at] = row;
    }
  }

  const Operands<F> inputs(threads, x, rows, width), hidden(pairs, inner);
  products<F>(
      threads, gate_up, [&](int at) { return inputs.row(row_at[at]); },
      [&](int64_t at, int channel, const float* sums, int strips) {
        for (int i = 0; i < strips / 2 * kStrip; i += kLanes) {
          const float* gate = sums + i + i / kStrip * kStrip;
          F::put(hidden.row(at) + channel / 2 + i, silu(load(gate)) * load(gate + kStrip));
        }
      });
  products<F>(
      threads, down, [&](int at) { return hidden.row(at); },
      [&](int64_t at, int channel, const float* sums, int) {
        store_panel(out + int64_t(pair_at[at]) * width + channel, sums, width - channel);
      });
}

void experts(Threads& threads, const float* x, int rows, const int32_t* choices, int slots,
             const std::vector<Expert>& weights, float* out) {
  const auto as = weights[0].down.format == Format::bf16 ? experts_as<Bf16> : experts_as<F32>;
  as(threads, x, rows, choices, slots, weights, out);
}
