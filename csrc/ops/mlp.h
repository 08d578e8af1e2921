// A plain feed-forward block: out = down(activation(up x)).
//
// Order of summation: both products are those of product.h. The activation is computed in f32 and rounded
// once to the format.

template <class F>
void run_mlp(Threads& threads, const float* x, int rows, const Matrix& up, const Matrix& down,
             ActivationKind kind, float* out) {
  const Operands<F> inputs(rows, up.inputs);
  const Hidden<F> active(rows, up.outputs);
  inputs.fill(threads, x, rows, up.inputs, up.inputs);
  products<F>(
      threads, {{&up, 0, rows}}, [&](int row) { return inputs.row(row); },
      [&](int64_t row, int channel, const float* sums, int strips) {
        for (int i = 0; i < strips * kStrip; i += kLanes)
          active.put(row, channel + i,
                     kind == ActivationKind::gelu ? gelu(load(sums + i)) : gelu_tanh(load(sums + i)));
      });
  active.read(threads, [&](const Operands<F>& hidden) {
    products<F>(
        threads, {{&down, 0, rows}}, [&](int row) { return hidden.row(row); },
        [&](int64_t row, int channel, const float* sums, int) {
          store_panel(out + row * down.outputs + channel, sums, down.outputs - channel);
        });
  });
}

void mlp(Threads& threads, const float* x, int rows, const Matrix& up, const Matrix& down,
         ActivationKind kind, float* out) {
  with_format(up.format, [&](auto format) {
    using F = decltype(format);
    // With rows enough, a thread takes a block through both products, and its hidden rows stay in L2.
    // A matrix unit would outrun the weights, which each block reads again.
    constexpr int kBlockRows = 48;
    if (kOnUnit<F> || rows < 2 * kBlockRows * threads.count())
      return run_mlp<F>(threads, x, rows, up, down, kind, out);
    const int64_t tiles = ceil_div(rows, kTileRows), blocks = round_up(rows / kBlockRows, threads.count());
    threads.run(int(blocks), [&](int i) {
      const int64_t first = tiles * i / blocks * kTileRows;
      const int64_t end = std::min<int64_t>(rows, tiles * (i + 1) / blocks * kTileRows);
      Threads alone(1);
      run_mlp<F>(alone, x + first * up.inputs, int(end - first), up, down, kind, out + first * down.outputs);
    });
  });
}
