// Native sparse attention's compressed and selected branches, over a cache that already holds the step.
//
// Order of summation: a block's mean adds its stored keys or values from first to last, and divides once.
// The compressed branch folds the means of the blocks that have ended as attention.h folds keys. A block's
// importance adds exp(s - m) / total(l) over the heads of a group, in their order. The selected branch folds
// the pages of the row's own block and of the most important earlier ones, four at a time from the oldest.

template <class F>
INLINE float stored(const Line* lines, int step, int lane) {
  const uint32_t word = lines[step / F::kDepth].words[lane];
  return from_bits(F::kDepth == 1 ? word : word >> (step % 2 * 16) << 16);
}

INLINE float* means_of(const KvPages& cache, const Blocks& blocks, int page, int head, int token) {
  const int64_t block = ((int64_t(page) * cache.heads + head) * kPageTokens + token) / blocks.size;
  return blocks.means + block * (cache.head_dim + cache.value_dim);
}

// For the blocks of a page that end among its tokens from `first` to below `end`.
template <class F>
void take_means(const KvPages& cache, const Blocks& blocks, int page, int first, int end) {
  for (int start = first / blocks.size * blocks.size; start + blocks.size <= end; start += blocks.size) {
    for (int head = 0; head < cache.heads; head++) {
      float* mean = means_of(cache, blocks, page, head, start);
      const Line *keys = cache.keys(page, head), *values = cache.values(page, head);
      for (int i = 0; i < cache.head_dim + cache.value_dim; i++) {
        const int d = i - cache.head_dim;
        float sum = 0;
        for (int t = start; t < start + blocks.size; t++) {
          sum += d < 0 ? stored<F>(keys, i, t) : stored<F>(values, d / kStrip * kPageTokens + t, d % kStrip);
        }
        mean[i] = sum / float(blocks.size);
      }
    }
  }
}

// The query heads of one row that share a key head.
template <class F>
class Reader {
 public:
  Reader(const KvPages& cache, const Attending& how)
      : cache_(cache),
        scale_(how.scale),
        group_(how.heads / cache.heads),
        operands_(group_ + Multiplier<F>::kSlack, cache.head_dim),
        outputs_(group_, cache.value_dim),
        memory_(group_ * sizeof(Query)) {}

  void read(const float* row, int head, const Span& span, int position, const Blocks& blocks,
            const KvPages& summary, int first_summary, float* compressed, float* selected) {
    for (int g = 0; g < group_; g++) put_row<F>(operands_.row(g), row + g * cache_.head_dim, cache_.head_dim);
    const int ended = (position + 1) / blocks.size, own = position / blocks.size;
    pages_.clear(), masks_.clear();
    for (int first = 0; first < ended; first += kPageTokens) {
      pages_.push_back(first_summary + first / kPageTokens);
      masks_.push_back(uint16_t(bits_below(ended - first)));
    }
    fold_pages(summary, head, compressed);

    choose(own, std::min(blocks.chosen - 1, own));
    pages_.clear(), masks_.clear();
    for (size_t i = 0; i < chosen_.size(); i++) {
      const int start = chosen_[i] * blocks.size, page = start / kPageTokens;
      if (!i || page != chosen_[i - 1] * blocks.size / kPageTokens) {
        pages_.push_back(span.pages[page]), masks_.push_back(0);
      }
      masks_.back() |=
          uint16_t(bits_below(std::min(blocks.size, position + 1 - start)) << start % kPageTokens);
    }
    fold_pages(cache_, head, selected);
  }

 private:
  // Attends to the marked keys of the listed pages, and keeps the scores. With none the result is zero.
  void fold_pages(const KvPages& from, int head, float* out) {
    Query* queries = memory_.as<Query>();
    const int count = int(pages_.size());
    stride_ = round_up(count * kPageTokens, kKeyBlock);
    scores_.resize(group_ * stride_);
    for (int g = 0; g < group_; g++) {
      std::fill_n(outputs_.row(g), round_up(from.value_dim, kStrip), 0.0f);
      queries[g] = {{}, -__FLT_MAX__, scale_, 0, 0, nullptr, outputs_.row(g)};
    }
    for (int first = 0; first < count; first += kBlockPages) {
      const int used = std::min(kBlockPages, count - first);
      uint64_t seen = 0;
      std::memcpy(&seen, &masks_[first], used * sizeof(uint16_t));
      for (int g = 0, rows; g < group_; g += rows) {
        rows = std::min(Multiplier<F>::kRows, group_ - g);
        for (int r = 0; r < rows; r++) queries[g + r].seen = seen;
        Prefetch none[kBlockPages];
        alignas(64) float kept[Multiplier<F>::kRows][kPanel];
        fold<F>(multiply_, queries + g, operands_.row(g), operands_.stride, rows,
                {from, head, &pages_[first], used, none}, kept);
        for (int r = 0; r < rows; r++)
          std::copy_n(kept[r], kKeyBlock, &scores_[(g + r) * stride_ + first * kPageTokens]);
      }
    }
    for (int g = 0; count && g < group_; g++) finish(queries[g], from.value_dim, out + g * from.value_dim);
    if (!count) std::fill_n(out, group_ * from.value_dim, 0.0f);
  }

  // By the scores of the compressed branch. Block `own` comes last.
  void choose(int own, int count) {
    const Query* queries = memory_.as<Query>();
    importance_.assign(stride_, 0);
    for (int g = 0; g < group_; g++) {
      const float sum = total(queries[g].sums);
      for (int i = 0; i < own; i += kLanes) {
        store(&importance_[i],
              load(&importance_[i]) + exp(load(&scores_[g * stride_ + i]) - queries[g].maximum) / sum);
      }
    }
    chosen_.resize(count);
    if (count) top_indices(importance_.data(), own, count, chosen_.data());
    std::sort(chosen_.begin(), chosen_.end());
    chosen_.push_back(own);
  }

  const KvPages& cache_;
  const float scale_;
  const int group_;
  const Operands<F> operands_;
  const Operands<F32> outputs_;
  const Scratch memory_;
  Multiplier<F> multiply_;
  int64_t stride_ = 0;
  std::vector<int32_t> pages_, chosen_;
  std::vector<uint16_t> masks_;
  std::vector<float> scores_, importance_;
};

template <class F>
void sparse_as(Threads& threads, const float* qkv, const Attending& how, const KvPages& cache,
               const Batch& batch, const Blocks& blocks, float* out) {
  const std::vector<Piece> pieces = pieces_by_page(batch);
  threads.run(int(pieces.size()), [&](int p) {
    const int at = pieces[p].span->position + pieces[p].first, offset = at % kPageTokens;
    take_means<F>(cache, blocks, pieces[p].span->pages[at / kPageTokens], offset, offset + pieces[p].tokens);
  });
  for (const PageCopy& copy : batch.copies) take_means<F>(cache, blocks, copy.target, 0, copy.tokens);

  // The means lie with their pages, so that they are shared and freed with them. Tiles need them side by
  // side.
  std::vector<int> firsts = {0};
  const auto ended = [&](const Span& span) { return (span.position + span.rows) / blocks.size; };
  for (const Span& span : batch.spans)
    firsts.push_back(firsts.back() + int(ceil_div(ended(span), kPageTokens)));
  KvPages summary = cache;
  const Scratch memory((firsts.back() + 1) * cache.heads * cache.head_lines * sizeof(Line));
  summary.lines = memory.as<Line>();
  threads.run(int(batch.spans.size()) * cache.heads, [&](int task) {
    const int s = task / cache.heads, head = task % cache.heads;
    for (int block = 0; block < ended(batch.spans[s]); block++) {
      const int page = firsts[s] + block / kPageTokens, at = block * blocks.size;
      if (block % kPageTokens == 0) std::fill_n(summary.keys(page, head), summary.head_lines, Line{});
      const float* mean =
          means_of(cache, blocks, batch.spans[s].pages[at / kPageTokens], head, at % kPageTokens);
      store_token<F>(summary, page, block % kPageTokens, head, mean, mean + cache.head_dim);
    }
  });

  const int64_t group = how.heads / cache.heads, half = how.heads * cache.value_dim;
  threads.run(int(pieces.size()) * cache.heads, [&](int task) {
    const Piece& piece = pieces[task / cache.heads];
    const int head = task % cache.heads;
    Reader<F> reader(cache, how);
    for (int token = piece.first; token < piece.first + piece.tokens; token++) {
      const int64_t row = piece.span->first_row + token;
      float* compressed = out + row * 2 * half + head * group * cache.value_dim;
      reader.read(qkv + row * cache.row_width(how.heads) + head * group * cache.head_dim, head, *piece.span,
                  piece.span->position + token, blocks, summary, firsts[piece.span - batch.spans.data()],
                  compressed, compressed + half);
    }
  });
}

// out is [row][compressed, selected][head][value].
void sparse_attention(Threads& threads, const float* qkv, const Attending& how, const KvPages& cache,
                      const Batch& batch, const Blocks& blocks, float* out) {
  with_kv_format(cache.format, [&](auto f) {
    // python/ refuses a cache in int8.
    if constexpr (!kQuantised<decltype(f)>)
      sparse_as<decltype(f)>(threads, qkv, how, cache, batch, blocks, out);
  });
}
