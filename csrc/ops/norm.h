// RMS normalisation: out = (x * (1 / sqrt(sum(x^2) / width + eps))) * weight.
//
// Order of summation: squares join the 16 lanes of vector.h by FMA. The root and the divisions are IEEE's.

INLINE float sum_of_squares(const float* x, int width, float centre = 0) {
  Sums squares = {};
  for (int i = 0; i < width; i += kStrip) {
    UNROLL for (int r = 0; r < kRegs; r++) {
      const Reg value = load(x + i + r * kLanes, width - i - r * kLanes, centre) - centre;
      squares.regs[r] = fma(value, value, squares.regs[r]);
    }
  }
  return total(squares);
}

INLINE void normalise(const float* in, const float* weight, int width, float eps, float* out) {
  const float scale = 1 / __builtin_sqrtf(sum_of_squares(in, width) / float(width) + eps);
  for (int i = 0; i < width; i += kLanes) {
    store(out + i, load(in + i, width - i) * scale * load(weight + i, width - i), width - i);
  }
}

void rms_norm(Threads& threads, const float* x, const float* weight, int rows, int width, float eps,
              float* out) {
  threads.for_rows(rows, width,
                   [&](int64_t row) { normalise(x + row * width, weight, width, eps, out + row * width); });
}

// The same in place, for each of `heads` runs of `size` columns from column `first` on.
void norm_heads(Threads& threads, float* x, int rows, int width, int first, const float* weight, int heads,
                int size, float eps) {
  threads.for_rows(rows, heads * size, [&](int64_t row) {
    for (int head = 0; head < heads; head++) {
      float* at = x + row * width + first + head * size;
      normalise(at, weight + head * size, size, eps, at);
    }
  });
}

// Layer normalisation: out = fma((x - mean) * (1 / sqrt(sum((x - mean)^2) / width + eps)), weight, bias).
//
// Order of summation: the elements, and then the squares by FMA, join the 16 lanes of vector.h.
void layer_norm(Threads& threads, const float* x, const float* weight, const float* bias, int rows, int width,
                float eps, float* out) {
  threads.for_rows(rows, width, [&](int64_t row) {
    const float* in = x + row * width;
    Sums sums = {};
    for (int i = 0; i < width; i += kStrip) {
      UNROLL for (int r = 0; r < kRegs; r++) sums.regs[r] +=
          load(in + i + r * kLanes, width - i - r * kLanes);
    }
    const float mean = total(sums) / float(width);
    const float scale = 1 / __builtin_sqrtf(sum_of_squares(in, width, mean) / float(width) + eps);
    for (int i = 0; i < width; i += kLanes) {
      const int left = width - i;
      const Reg scaled = (load(in + i, left) - mean) * scale;
      store(out + row * width + i, fma(scaled, load(weight + i, left), load(bias + i, left)), left);
    }
  });
}
