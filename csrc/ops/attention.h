// Paged attention with grouped queries. New keys and values are stored first and always read from the cache.
//
// Order of summation, the same for prefill and decode. A row folds blocks of 64 keys, at absolute positions
// and from the first, into a running maximum m, 16 lane sums l and an output o:
//   s = (q . k) * scale, by the chain of tile.h; -infinity for a key that the row must not see
//   m' = max(m, s);  a = exp(m - m');  p = exp(s - m')
//   l = l * a, then + p, key by key within each lane
//   o = fma(o, a, p . v), where p is rounded to the format and the chain starts at +0 in each block
// The result is o / total(l) + 0. Hidden keys add only zeros, and the last addition removes a zero's sign.

constexpr int kBlockPages = kKeyBlock / kPageTokens;
static_assert(kKeyBlock == kPanel, "the scores of a block are one panel");

struct Query {
  Sums sums;
  float maximum, rescale;
  int visible;  // keys at positions below this
  float* output;
};

INLINE Reg lane_numbers() {
  static constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// Turns a tile of scores into weights, and moves each row's maximum and sums on. Each stage runs over all
// rows before the next, so that their long dependency chains overlap.
template <class F>
INLINE void weigh(Query* queries, int count, TileOutput& scores, int first_key, int keys, float scale,
                  typename F::Operand (&weights)[kTileRows][kKeyBlock]) {
  alignas(64) float drops[kStrip] = {};
  for (int r = 0; r < count; r++) {
    const float visible = float(queries[r].visible - first_key);
    Reg best = splat(queries[r].maximum);
    for (int i = 0; i < keys; i += kLanes) {
      const Reg score = lane_numbers() < visible - float(i) ? load(scores[r] + i) * scale : splat(-kInfinity);
      store(scores[r] + i, score);
      best = larger(score, best);
    }
    const float maximum = largest_lane(best);
    drops[r] = queries[r].maximum - maximum;
    queries[r].maximum = maximum;
  }
  for (int r = 0; r < count; r += kLanes) store(drops + r, exp(load(drops + r)));
  for (int r = 0; r < count; r++) {
    const float maximum = queries[r].maximum;
    queries[r].rescale = drops[r];
    UNROLL for (int reg = 0; reg < kRegs; reg++) {
      Reg sum = queries[r].sums.regs[reg] * drops[r];
      for (int i = reg * kLanes; i < keys; i += kStrip) {
        const Reg weight = exp(load(scores[r] + i) - maximum);
        sum += weight;
        F::put(weights[r] + i, weight);
      }
      queries[r].sums.regs[reg] = sum;
    }
  }
}

// Folds the first `used` pages of one block into a tile of rows.
template <class F>
void fold(Query* queries, const typename F::Operand* const* rows, int count, const KvPages& cache, int head,
          const int32_t* pages, int used, int first_key, float scale) {
  constexpr int kPageSteps = kPageTokens / F::kDepth;
  alignas(64) TileOutput sums;
  alignas(64) typename F::Operand weights[kTileRows][kKeyBlock];
  Prefetch none;

  Strips keys = {{}, used, 1, cache.head_dim / F::kDepth};
  for (int p = 0; p < used; p++) keys.starts[0][p] = cache.keys(pages[p], head);
  tile<F>(rows, count, keys, none, sums);
  weigh<F>(queries, count, sums, first_key, used * kPageTokens, scale, weights);

  const typename F::Operand* weight_rows[kTileRows];
  for (int r = 0; r < kTileRows; r++) weight_rows[r] = weights[r];
  const int strips = int(ceil_div(cache.head_dim, kStrip));
  for (int first = 0; first < strips; first += kPanelStrips) {
    Strips values = {{}, std::min(kPanelStrips, strips - first), used, kPageSteps};
    for (int p = 0; p < used; p++) {
      const Line* page = cache.values(pages[p], head);
      for (int s = 0; s < values.count; s++) values.starts[p][s] = page + (first + s) * kPageSteps;
    }
    tile<F>(weight_rows, count, values, none, sums);
    for (int r = 0; r < count; r++) {
      float* output = queries[r].output + first * kStrip;
      const Reg rescale = splat(queries[r].rescale);
      for (int i = 0; i < values.count * kStrip; i += kLanes) {
        store(output + i, fma(load(output + i), rescale, load(sums[r] + i)));
      }
    }
  }
}

// Query heads that share a key head are rows of the same tiles, and so are neighbouring tokens.
template <class F>
void attend(const AttentionTask& task, const float* qkv, int heads, const KvPages& cache, float scale,
            float* out) {
  using Operand = typename F::Operand;
  const Span& span = *task.span;
  const int64_t size = cache.head_dim, padded = round_up(size, kStrip),
                width = (heads + 2 * cache.heads) * size;
  const int group = heads / cache.heads, count = task.tokens * group;
  static thread_local std::vector<Line> memory;
  memory.resize(ceil_div(count * (sizeof(Query) + padded * (sizeof(float) + sizeof(Operand))), sizeof(Line)));
  Query* queries = reinterpret_cast<Query*>(memory.data());
  float* outputs = reinterpret_cast<float*>(queries + count);
  Operand* operands = reinterpret_cast<Operand*>(outputs + count * padded);

  for (int head = task.first_head; head < task.end_head; head++) {
    std::fill_n(outputs, count * padded, 0.0f);
    for (int i = 0; i < count; i++) {
      const int token = task.first + i / group;
      const int visible = span.position + (span.causal ? token + 1 : span.rows);
      queries[i] = {{}, -__FLT_MAX__, 1, visible, outputs + i * padded};
      const float* query = qkv + (span.first_row + token) * width + (head * group + i % group) * size;
      put_row<F>(operands + i * padded, query, int(size));
    }
    for (int key = 0; key < queries[count - 1].visible; key += kKeyBlock) {
      for (int i = 0, rows; i < count; i += rows) {
        rows = next_tile_rows(count - i);
        const int left = queries[i + rows - 1].visible - key;
        if (left <= 0) continue;
        const Operand* starts[kTileRows];
        for (int r = 0; r < rows; r++) starts[r] = operands + (i + r) * padded;
        const int used = std::min(kBlockPages, int(ceil_div(left, kPageTokens)));
        fold<F>(queries + i, starts, rows, cache, head, &span.pages[key / kPageTokens], used, key, scale);
      }
    }
    for (int i = 0; i < count; i++) {
      const int64_t row = span.first_row + task.first + i / group;
      float* result = out + (row * heads + head * group + i % group) * size;
      const float sum = total(queries[i].sums);
      for (int d = 0; d < size; d += kLanes)
        store(result + d, load(queries[i].output + d) / sum + 0.0f, size - d);
    }
  }
}

template <class F>
void attention_as(Threads& threads, const float* qkv, int heads, const KvPages& cache, const Batch& batch,
                  float scale, float* out) {
  store_batch<F>(threads, qkv, heads, cache, batch);
  const auto tasks = plan_attention(batch, cache.heads, heads / cache.heads, threads.count());
  threads.run(int(tasks.size()), [&](int i) { attend<F>(tasks[i], qkv, heads, cache, scale, out); });
}

void attention(Threads& threads, const float* qkv, int heads, const KvPages& cache, const Batch& batch,
               float scale, float* out) {
  const auto as = cache.format == Format::bf16 ? attention_as<Bf16> : attention_as<F32>;
  as(threads, qkv, heads, cache, batch, scale, out);
}
