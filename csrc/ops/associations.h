// The associative memory of ARMT. It maps a key's features f to values A f and a normaliser z . f.
//
// Order of summation: A f and z . f are f32 chains of tile.h. Reading adds A f / (z . f + eps) to the row.
// Writing adds f[n] * u to row n of the memory by FMA, token after token, where every u comes from the old
// memory: sigmoid(rate) * (v - A f / (z . f + eps)) for A, and 1 - (z . f + eps) / (|f|^2 + eps), held
// between 0 and 1, for z. An empty memory is not read, and its u are sigmoid(rate) * v and 1.

constexpr float kMemoryEps = 1e-5f;

// The DPFP-3 map of Schlag, Irie and Schmidhuber (2021). NaN passes through.
INLINE void features_of(const float* key, int size, float* out) {
  static thread_local std::vector<float> doubled;  // three numbers from its end come first, for the rolls
  const int count = 2 * size;
  doubled.resize(3 + count);
  float* u = doubled.data() + 3;
  for (int i = 0; i < size; i++) u[i] = key[i] < 0 ? 0 : key[i], u[size + i] = key[i] > 0 ? 0 : -key[i];
  for (int roll = 1; roll <= 3; roll++) {
    u[-roll] = u[count - roll];
    for (int i = 0; i < count; i++) *out++ = u[i] * u[i - roll];
  }
}

// Each row's features, and what its run's source holds for them.
struct Recalled {
  Operands<F32> features, values;
  std::vector<uint8_t> empty;

  Recalled(Threads& threads, const float* keys, int64_t stride, Associations shape, Slots slots,
           const Runs& runs)
      : features(runs.rows, 6 * shape.key_dim), values(runs.rows, shape.width + 1), empty(runs.rows) {
    threads.for_rows(runs.rows, 12 * shape.key_dim, [&](int64_t row) {
      features_of(keys + row * stride, shape.key_dim, features.row(row));
    });
    std::vector<Matrix> matrices;
    std::vector<Group> groups;
    matrices.reserve(runs.waves[0].size());
    for (const Run& run : runs.waves[0]) {
      std::fill_n(empty.begin() + run.first_row, run.rows, run.source < 0);
      if (run.source >= 0 && run.rows) {
        groups.push_back({&matrices.emplace_back(shape.at(slots[run.source])), run.first_row, run.rows});
      }
    }
    products<F32>(
        threads, groups, [&](int row) { return features.row(row); },
        [&](int64_t row, int channel, const float* sums, int strips) {
          std::copy_n(sums, strips * kStrip, values.row(row) + channel);
        });
  }
};

void recall(Threads& threads, float* x, const float* queries, Associations shape, Slots slots,
            const Runs& runs) {
  const Recalled found(threads, queries, shape.key_dim, shape, slots, runs);
  const int width = shape.width;
  threads.for_rows(runs.rows, width, [&](int64_t row) {
    const float* values = found.values.row(row);
    for (int i = 0; !found.empty[row] && i < width; i += kLanes) {
      float* at = x + row * width + i;
      store(at, load(at, width - i) + load(values + i) / (values[width] + kMemoryEps), width - i);
    }
  });
}

// A row of x is a key, a value and a rate. A run of no rows copies its source.
void memorise(Threads& threads, const float* x, Associations shape, Slots slots, const Runs& runs) {
  const int width = shape.width, depth = 6 * shape.key_dim, stride = shape.key_dim + width + 1;
  const Recalled found(threads, x, stride, shape, slots, runs);
  threads.for_rows(runs.rows, width, [&](int64_t row) {
    float* update = found.values.row(row);
    const float* value = x + row * stride + shape.key_dim;
    const bool empty = found.empty[row];
    const float known = empty ? 1 : update[width] + kMemoryEps;
    const Reg rate = sigmoid(splat(value[width]));
    for (int i = 0; i < width; i += kLanes) {
      store(update + i, rate * (load(value + i, width - i) - (empty ? Reg{} : load(update + i) / known)));
    }
    const float news = 1 - known / (sum_of_squares(found.features.row(row), depth) + kMemoryEps);
    std::fill(update + width, update + round_up(width + 1, kStrip), 0.0f);
    update[width] = empty || news > 1 ? 1 : news < 0 ? 0 : news;
  });
  const std::vector<Run>& wave = runs.waves[0];
  const int strips = shape.at(nullptr).strips();
  threads.for_rows(int(wave.size()) * strips, depth * kStrip, [&](int64_t task) {
    constexpr int kAtOnce = 6;  // chains, to cover the latency; it divides the depth
    const Run& run = wave[task / strips];
    const int strip = task % strips;
    for (int n = 0; n < depth; n += kAtOnce) {
      for (int lane = 0; lane < kStrip; lane += kLanes) {
        const int64_t offset = (int64_t(strip) * depth + n) * kStrip + lane;
        Reg sums[kAtOnce];
        UNROLL for (int i = 0; i < kAtOnce; i++) {
          sums[i] = run.source < 0 ? Reg{} : load(slots[run.source] + offset + i * kStrip);
        }
        for (int row = run.first_row; row < run.first_row + run.rows; row++) {
          const Reg update = load(found.values.row(row) + strip * kStrip + lane);
          UNROLL for (int i = 0; i < kAtOnce; i++) sums[i] =
              fma(splat(found.features.row(row)[n + i]), update, sums[i]);
        }
        UNROLL for (int i = 0; i < kAtOnce; i++) store(slots[run.target] + offset + i * kStrip, sums[i]);
      }
    }
  });
}
