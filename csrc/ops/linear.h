// out = x W^T + bias. Order of summation: that of product.h, after x is rounded to the matrix's format.

template <class F>
void linear_as(Threads& threads, const float* x, int rows, const Matrix& matrix, float* out) {
  const Operands<F> operands(threads, x, rows, matrix.inputs);
  products<F>(
      threads, {{&matrix, 0, rows}}, [&](int row) { return operands.row(row); },
      [&](int64_t row, int channel, const float* sums, int) {
        store_panel(out + row * matrix.outputs + channel, sums, matrix.outputs - channel);
      });
}

void linear(Threads& threads, const float* x, int rows, const Matrix& matrix, float* out) {
  (matrix.format == Format::bf16 ? linear_as<Bf16> : linear_as<F32>)(threads, x, rows, matrix, out);
}
