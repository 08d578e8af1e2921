// Rotary positions, in place, on the first `heads` heads of each row. a and b are the halves of a head's
// first `rotated` numbers.
//
// Order of roundings: a' = fma(a, cos, -(b sin)) and b' = fma(b, cos, a sin).

void rotate(Threads& threads, float* x, int rows, int width, const float* table, int heads, int head_dim,
            int rotated) {
  const int half = rotated / 2;
  threads.for_rows(rows, width, [&](int64_t row) {
    const float* angles = table + row * rotated;
    for (int head = 0; head < heads; head++) {
      float* at = x + row * width + head * head_dim;
      for (int i = 0; i < half; i += kLanes) {
        const int left = half - i;
        const Reg cosine = load(angles + i, left), sine = load(angles + half + i, left);
        const Reg a = load(at + i, left), b = load(at + half + i, left);
        store(at + i, fma(a, cosine, -(b * sine)), left);
        store(at + half + i, fma(b, cosine, a * sine), left);
      }
    }
  });
}
