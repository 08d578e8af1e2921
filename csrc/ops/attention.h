// Paged attention with grouped queries. New keys and values are stored first and always read from the cache.
//
// Order of summation, the same for prefill and decode. A row folds blocks of 64 keys, at absolute positions
// and from the first, into a running maximum m, 16 lane sums l and an output o:
//   s = (q . k) * scale, by the chain of tile.h; -infinity for a key that the row must not see
//   m' = max(m, s);  a = exp(m - m');  p = exp(s - m')
//   l = l * a, then + p, key by key within each lane
//   o = fma(o, a, p . v), where p is rounded to the format and the chain starts at +0 in each block
// The result is o / total(l) + 0. Hidden keys add only zeros, and the last addition removes a zero's sign.
//
// Rows of different sequences go through a block that they share in the same tiles, and each carries its own
// state on from there. Nothing is merged, so sharing changes no bit.

static_assert(kKeyBlock == kPanel, "the scores of a block are one panel");

struct Query {
  Sums sums;
  float maximum, rescale;
  int visible;  // keys at positions below this
  const int32_t* pages;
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

INLINE void fetch(Prefetch& range) {
  for (; range.next < range.end; range.next++) __builtin_prefetch(range.next, 0, 2);
}

// Folds the first `used` pages of one block into a tile of rows, and fetches the next block's between stages.
template <class F>
void fold(Query* queries, const typename F::Operand* const* rows, int count, const KvPages& cache, int head,
          const int32_t* pages, int used, int first_key, float scale, Prefetch (&ahead)[kBlockPages]) {
  constexpr int kPageSteps = kPageTokens / F::kDepth;
  alignas(64) TileOutput sums;
  alignas(64) typename F::Operand weights[kTileRows][kKeyBlock];
  Prefetch none;

  Strips keys = {{}, used, 1, cache.head_dim / F::kDepth};
  for (int p = 0; p < used; p++) keys.starts[0][p] = cache.keys(pages[p], head);
  fetch(ahead[0]);
  tile<F>(rows, count, keys, none, sums);
  fetch(ahead[1]);
  weigh<F>(queries, count, sums, first_key, used * kPageTokens, scale, weights);
  fetch(ahead[2]);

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
    fetch(ahead[3]);
    for (int r = 0; r < count; r++) {
      float* output = queries[r].output + first * kStrip;
      const Reg rescale = splat(queries[r].rescale);
      for (int i = 0; i < values.count * kStrip; i += kLanes) {
        store(output + i, fma(load(output + i), rescale, load(sums[r] + i)));
      }
    }
  }
}

// Neighbouring rows that read the same block.
struct Visit {
  int key, first, end, pages;
};

INLINE bool share_block(const Query& a, const Query& b, int key) {
  if (a.pages == b.pages) return b.visible > key;
  return std::min(a.visible, b.visible) >= key + kKeyBlock &&
         std::memcmp(a.pages + key / kPageTokens, b.pages + key / kPageTokens,
                     kBlockPages * sizeof(int32_t)) == 0;
}

INLINE int pages_seen(const Query* begin, const Query* end, int key) {
  int visible = 0;
  for (const Query* query = begin; query < end; query++) visible = std::max(visible, query->visible);
  return std::min(kBlockPages, int(ceil_div(visible - key, kPageTokens)));
}

void list_visits(const Query* queries, int count, std::vector<Visit>& visits) {
  visits.clear();
  for (int key = 0, found = 1; found; key += kKeyBlock) {
    found = 0;
    for (int first = 0, end; first < count; first = end) {
      end = first + 1;
      if (queries[first].visible <= key) continue;
      while (end < count && share_block(queries[end - 1], queries[end], key)) end++;
      visits.push_back({key, first, end, pages_seen(queries + first, queries + end, key)});
      found++;
    }
  }
}

// Query heads that share a key head are rows of the same tiles, and so are neighbouring tokens.
template <class F>
void attend(const AttentionPlan& plan, const AttentionTask& task, const float* qkv, int heads,
            const KvPages& cache, float scale, float* out) {
  using Operand = typename F::Operand;
  const int64_t size = cache.head_dim, padded = round_up(size, kStrip),
                width = (heads + 2 * cache.heads) * size;
  const int group = heads / cache.heads;
  int count = 0;
  for (int p = task.first_piece; p < task.end_piece; p++) count += plan.pieces[p].tokens * group;
  static thread_local std::vector<Line> memory;
  static thread_local std::vector<Visit> visits;
  const size_t lines =
      ceil_div(count * (sizeof(Query) + padded * (sizeof(float) + sizeof(Operand))), sizeof(Line));
  if (memory.size() < lines) memory.resize(lines);
  Query* queries = reinterpret_cast<Query*>(memory.data());
  float* outputs = reinterpret_cast<float*>(queries + count);
  Operand* operands = reinterpret_cast<Operand*>(outputs + count * padded);
  // Calls visit(i, span, token, the query head's place in its group) for each row.
  const auto each_row = [&](const auto& visit) {
    for (int p = task.first_piece, i = 0; p < task.end_piece; p++) {
      const Piece& piece = plan.pieces[p];
      for (int token = piece.first; token < piece.first + piece.tokens; token++) {
        for (int member = 0; member < group; member++) visit(i++, *piece.span, token, member);
      }
    }
  };

  for (int head = task.first_head; head < task.end_head; head++) {
    std::fill_n(outputs, count * padded, 0.0f);
    each_row([&](int i, const Span& span, int token, int member) {
      const int visible = span.position + (span.causal ? token + 1 : span.rows);
      queries[i] = {{}, -__FLT_MAX__, 1, visible, span.pages.data(), outputs + i * padded};
      put_row<F>(operands + i * padded,
                 qkv + (span.first_row + token) * width + (head * group + member) * size, int(size));
    });
    if (head == task.first_head) list_visits(queries, count, visits);
    for (size_t v = 0; v < visits.size(); v++) {
      const Visit &visit = visits[v], &next = visits[v + 1 < visits.size() ? v + 1 : 0];
      const int next_head = head + (v + 1 == visits.size());
      Prefetch ahead[kBlockPages];
      for (int p = 0; p < next.pages && next_head < task.end_head; p++) {
        const Line* page = cache.keys(queries[next.first].pages[next.key / kPageTokens + p], next_head);
        ahead[p] = {page, page + 2 * cache.page_lines(), 0};
      }
      for (int i = visit.first, rows; i < visit.end; i += rows) {
        rows = next_tile_rows(visit.end - i);
        const Operand* starts[kTileRows];
        for (int r = 0; r < rows; r++) starts[r] = operands + (i + r) * padded;
        fold<F>(queries + i, starts, rows, cache, head, queries[i].pages + visit.key / kPageTokens,
                pages_seen(queries + i, queries + i + rows, visit.key), visit.key, scale, ahead);
      }
    }
    each_row([&](int i, const Span& span, int token, int member) {
      float* result = out + (int64_t(span.first_row + token) * heads + head * group + member) * size;
      const float sum = total(queries[i].sums);
      for (int d = 0; d < size; d += kLanes)
        store(result + d, load(queries[i].output + d) / sum + 0.0f, size - d);
    });
  }
}

template <class F>
void attention_as(Threads& threads, const float* qkv, int heads, const KvPages& cache, const Batch& batch,
                  float scale, float* out) {
  store_batch<F>(threads, qkv, heads, cache, batch);
  const AttentionPlan plan = plan_attention(batch, cache.heads, heads / cache.heads, threads.count());
  threads.run(int(plan.tasks.size()),
              [&](int i) { attend<F>(plan, plan.tasks[i], qkv, heads, cache, scale, out); });
}

void attention(Threads& threads, const float* qkv, int heads, const KvPages& cache, const Batch& batch,
               float scale, float* out) {
  const auto as = cache.format == Format::bf16 ? attention_as<Bf16> : attention_as<F32>;
  as(threads, qkv, heads, cache, batch, scale, out);
}
