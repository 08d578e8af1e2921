// From the rows of a sequence to its embedding.
//
// Order of summation: a mean adds its rows from first to last, starting at +0, and divides once. A length is
// the root of squares that join the 16 lanes of vector.h by FMA, and each element is divided by it.

void mean_rows(Threads& threads, const float* x, const int32_t* starts, int count, int width, float* out) {
  threads.for_rows(count, 16 * width, [&](int64_t s) {
    for (int i = 0; i < width; i += kLanes) {
      Reg sum = {};
      for (int64_t row = starts[s]; row < starts[s + 1]; row++) sum += load(x + row * width + i, width - i);
      store(out + s * width + i, sum / float(starts[s + 1] - starts[s]), width - i);
    }
  });
}

void unit_length(Threads& threads, const float* x, int rows, int width, float* out) {
  threads.for_rows(rows, width, [&](int64_t row) {
    const float* in = x + row * width;
    const float length = __builtin_sqrtf(sum_of_squares(in, width));
    const float divisor = length < 1e-12f ? 1e-12f : length;
    for (int i = 0; i < width; i += kLanes)
      store(out + row * width + i, load(in + i, width - i) / divisor, width - i);
  });
}
