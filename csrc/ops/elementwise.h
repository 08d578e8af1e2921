// In-place updates with one rounding to an element: x + y * scale in one FMA, and x / divisor.

void add_scaled(Threads& threads, float* x, const float* y, int rows, int width, float scale) {
  threads.for_rows(rows, width, [&](int64_t row) {
    for (int64_t i = row * width, end = i + width; i < end; i += kLanes) {
      store(x + i, fma(load(y + i, end - i), splat(scale), load(x + i, end - i)), end - i);
    }
  });
}

void divide(Threads& threads, float* x, int rows, int width, float divisor) {
  threads.for_rows(rows, width, [&](int64_t row) {
    for (int64_t i = row * width, end = i + width; i < end; i += kLanes) {
      store(x + i, load(x + i, end - i) / divisor, end - i);
    }
  });
}
