// out = x W^T + bias. Order of summation: that of product.h, after x is rounded to the matrix's format.

void linear(Threads& threads, const float* x, int rows, const Matrix& matrix, float* out) {
  with_format(matrix.format, [&](auto format) {
    using F = decltype(format);
    const Operands<F> operands(rows, matrix.inputs);
    operands.fill(threads, x, rows, matrix.inputs, matrix.inputs);
    products<F>(
        threads, {{&matrix, 0, rows}}, [&](int row) { return operands.row(row); },
        [&](int64_t row, int channel, const float* sums, int) {
          store_panel(out + row * matrix.outputs + channel, sums, matrix.outputs - channel);
        });
  });
}
