// Paged attention with grouped queries. New keys and values are stored first and always read from the cache.
//
// Order of summation, the same for prefill and decode. A row folds blocks of 64 keys, at absolute positions
// and from the first, into a running maximum m, 16 lane sums l and an output o:
//   s = (q . k) * scale, by the chain of tile.h; -infinity for a key that the row must not see
//   m' = max(m, s);  a = exp(m - m');  p = exp(s - m')
//   l = l * a, then + p, key by key within each lane
//   o = fma(o, a, p . v), where p is rounded to the format and the chain starts at +0 in each block
// A sink starts m at its score and the first lane of l at 1.
// The result is o / total(l) + 0. Hidden keys add only zeros, and the last addition removes a zero's sign.
//
// Rows of different sequences go through a block that they share in the same tiles, and each carries its own
// state on from there. Nothing is merged, so sharing changes no bit.

static_assert(kKeyBlock == kPanel, "the scores of a block are one panel");

struct Query {
  Sums sums;
  float maximum, rescale;
  int oldest, visible;  // it sees keys from the one position to below the other
  const int32_t* pages;
  float* output;
  uint64_t seen = 0;  // a bit for each key of the block at hand

  bool sees(int block) const { return visible > block && oldest < block + kKeyBlock; }
};

INLINE uint64_t bits_below(int count) {
  return count >= 64 ? ~uint64_t(0) : (uint64_t(1) << std::max(count, 0)) - 1;
}

INLINE Bits lane_bits() {
  static constexpr uint32_t kBits[] = {1,   2,   4,    8,    16,   32,   64,    128,
                                       256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  return Bits(load(kBits));
}

INLINE void finish(const Query& query, int size, float* result) {
  const float sum = total(query.sums);
  for (int d = 0; d < size; d += kLanes) store(result + d, load(query.output + d) / sum + 0.0f, size - d);
}

// Turns a tile of scores into weights, and moves each row's maximum and sums on. Each stage runs over all
// rows before the next, so that their long dependency chains overlap.
template <class F>
INLINE void weigh(Query* queries, int count, TileOutput& scores, int keys, float scale,
                  typename F::Operand (&weights)[kTileRows][kKeyBlock]) {
  alignas(64) float drops[kStrip] = {};
  for (int r = 0; r < count; r++) {
    const uint64_t seen = queries[r].seen;
    Reg best = splat(queries[r].maximum);
    for (int i = 0; i < keys; i += kLanes) {
      const Reg score =
          (lane_bits() & uint32_t(seen >> i)) != 0 ? load(scores[r] + i) * scale : splat(-kInfinity);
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
// The scores go to `kept` too, if that is given.
template <class F>
void fold(Query* queries, const typename F::Operand* const* rows, int count, const KvPages& cache, int head,
          const int32_t* pages, int used, float scale, Prefetch (&ahead)[kBlockPages],
          TileOutput* kept = nullptr) {
  constexpr int kPageSteps = kPageTokens / F::kDepth;
  alignas(64) TileOutput sums;
  alignas(64) typename F::Operand weights[kTileRows][kKeyBlock];
  Prefetch none;

  Strips keys = {{}, used, 1, cache.head_dim / F::kDepth};
  for (int p = 0; p < used; p++) keys.starts[0][p] = cache.keys(pages[p], head);
  fetch(ahead[0]);
  tile<F>(rows, count, keys, none, sums);
  fetch(ahead[1]);
  weigh<F>(queries, count, sums, used * kPageTokens, scale, weights);
  if (kept) std::memcpy(kept, sums, sizeof sums);
  fetch(ahead[2]);

  const typename F::Operand* weight_rows[kTileRows];
  for (int r = 0; r < kTileRows; r++) weight_rows[r] = weights[r];
  const int strips = int(ceil_div(cache.value_dim, kStrip));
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
  if (!b.sees(key) || a.pages == b.pages) return b.sees(key);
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
  int oldest = INT32_MAX, visible = 0;
  for (int i = 0; i < count; i++)
    oldest = std::min(oldest, queries[i].oldest), visible = std::max(visible, queries[i].visible);
  for (int key = oldest / kKeyBlock * kKeyBlock; key < visible; key += kKeyBlock) {
    for (int first = 0, end; first < count; first = end) {
      end = first + 1;
      if (!queries[first].sees(key)) continue;
      while (end < count && share_block(queries[end - 1], queries[end], key)) end++;
      visits.push_back({key, first, end, pages_seen(queries + first, queries + end, key)});
    }
  }
}

// Query heads that share a key head are rows of the same tiles, and so are neighbouring tokens.
template <class F>
void attend(const AttentionPlan& plan, const AttentionTask& task, const float* qkv, const Attending& how,
            const KvPages& cache, float* out) {
  using Operand = typename F::Operand;
  const int heads = how.heads, group = heads / cache.heads;
  const int64_t size = cache.head_dim, padded = round_up(size, kStrip), width = cache.row_width(heads);
  const int64_t padded_value = round_up(cache.value_dim, kStrip);
  int count = 0;
  for (int p = task.first_piece; p < task.end_piece; p++) count += plan.pieces[p].tokens * group;
  static thread_local std::vector<Line> memory;
  static thread_local std::vector<Visit> visits;
  const size_t lines = ceil_div(
      count * (sizeof(Query) + padded_value * sizeof(float) + padded * sizeof(Operand)), sizeof(Line));
  if (memory.size() < lines) memory.resize(lines);
  Query* queries = reinterpret_cast<Query*>(memory.data());
  float* outputs = reinterpret_cast<float*>(queries + count);
  Operand* operands = reinterpret_cast<Operand*>(outputs + count * padded_value);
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
    std::fill_n(outputs, count * padded_value, 0.0f);
    each_row([&](int i, const Span& span, int token, int member) {
      const int visible = span.position + (span.causal ? token + 1 : span.rows);
      const int oldest = how.window ? std::max(visible - how.window, 0) : 0;
      queries[i] = {{}, -__FLT_MAX__, 1, oldest, visible, span.pages.data(), outputs + i * padded_value};
      if (how.sinks) queries[i].maximum = how.sinks[head * group + member], queries[i].sums.regs[0][0] = 1;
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
        ahead[p] = {page, page + cache.head_lines(), 0};
      }
      for (int i = visit.first, rows; i < visit.end; i += rows) {
        rows = next_tile_rows(visit.end - i);
        const Operand* starts[kTileRows];
        for (int r = 0; r < rows; r++) {
          Query& query = queries[i + r];
          query.seen = bits_below(query.visible - visit.key) & ~bits_below(query.oldest - visit.key);
          starts[r] = operands + (i + r) * padded;
        }
        fold<F>(queries + i, starts, rows, cache, head, queries[i].pages + visit.key / kPageTokens,
                pages_seen(queries + i, queries + i + rows, visit.key), how.scale, ahead);
      }
    }
    each_row([&](int i, const Span& span, int token, int member) {
      finish(queries[i], cache.value_dim,
             out + (int64_t(span.first_row + token) * heads + head * group + member) * cache.value_dim);
    });
  }
}

template <class F>
void attention_as(Threads& threads, const float* qkv, const Attending& how, const KvPages& cache,
                  const Batch& batch, float* out) {
  store_batch<F>(threads, qkv, how.heads, cache, batch);
  const AttentionPlan plan = plan_attention(batch, cache.heads, how.heads / cache.heads, threads.count());
  threads.run(int(plan.tasks.size()), [&](int i) { attend<F>(plan, plan.tasks[i], qkv, how, cache, out); });
}

void attention(Threads& threads, const float* qkv, const Attending& how, const KvPages& cache,
               const Batch& batch, float* out) {
  with_kv_format(cache.format,
                 [&](auto f) { attention_as<decltype(f)>(threads, qkv, how, cache, batch, out); });
}
