// RMS normalisation: out = (x * (1 / sqrt(sum(x^2) / width + eps))) * weight.
//
// Order of summation: squares join the 16 lanes of vector.h by FMA. The root and the divisions are IEEE's.

void rms_norm(Threads& threads, const float* x, const float* weight, int rows, int width, float eps,
              float* out) {
  threads.for_rows(rows, width, [&](int64_t row) {
    const float* in = x + row * width;
    Sums squares = {};
    for (int i = 0; i < width; i += kStrip) {
      UNROLL for (int r = 0; r < kRegs; r++) {
        const Reg value = load(in + i + r * kLanes, width - i - r * kLanes);
        squares.regs[r] = fma(value, value, squares.regs[r]);
      }
    }
    const float scale = 1 / __builtin_sqrtf(total(squares) / float(width) + eps);
    for (int i = 0; i < width; i += kLanes) {
      store(out + row * width + i, load(in + i, width - i) * scale * load(weight + i, width - i), width - i);
    }
  });
}
