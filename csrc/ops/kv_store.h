// Writing a step's keys and values into pages. Each number is rounded once to the format; nothing is summed.
//
// Both halves of a page are strips that a tile reads in place. Keys are one strip, with a lane for each
// token. Values are a strip for every 16 dimensions, with the tokens along K.
//
// Stored values are always finite. Attention multiplies the slots that a row must not see by zero, and
// 0 * NaN there would let a later token, or a page's last owner, spoil the row. So a value out of range is
// stored as zero and its key as NaN, which fails exactly the rows that do attend to it.

template <class F>
INLINE void store_token(const KvPages& cache, int page, int slot, int head, const float* key,
                        const float* value) {
  constexpr int kDepth = F::kDepth;
  const int size = cache.head_dim;
  alignas(64) typename F::Operand k[kMaxHeadDim], v[kMaxHeadDim];
  if (in_range(value, size)) {
    put_row<F>(k, key, size);
    put_row<F>(v, value, size);
  } else {
    for (int i = 0; i < size; i += kLanes) F::put(k + i, splat(kNan)), F::put(v + i, Reg{});
  }
  auto* keys = reinterpret_cast<typename F::Stored*>(cache.keys(page, head)) + slot * kDepth;
  for (int d = 0; d < size; d += kDepth) {
    UNROLL for (int i = 0; i < kDepth; i++) keys[d * kStrip + i] = F::stored(k[d + i]);
  }
  auto* values = reinterpret_cast<typename F::Stored*>(cache.values(page, head));
  values += slot / kDepth * kDepth * kStrip + slot % kDepth;
  for (int d = 0; d < size; d += kStrip) {
    UNROLL for (int i = 0; i < kStrip; i++) {
      if (d + i < size) values[d * kPageTokens + i * kDepth] = F::stored(v[d + i]);
    }
  }
}

template <class F>
void copy_tokens(const KvPages& cache, const PageCopy& copy, int head) {
  constexpr int kSteps = kPageTokens / F::kDepth;
  const Line *keys = cache.keys(copy.source, head), *values = cache.values(copy.source, head);
  Line *new_keys = cache.keys(copy.target, head), *new_values = cache.values(copy.target, head);
  for (int line = 0; line < cache.page_lines(); line++) {
    std::memcpy(new_keys + line, keys + line, copy.tokens * sizeof(uint32_t));
    const int left = copy.tokens - line % kSteps * F::kDepth;
    if (left >= F::kDepth) {
      new_values[line] = values[line];
    } else if (left > 0) {  // the even token of a pair, whose odd one belongs to the new owner
      for (int i = 0; i < kStrip; i++) std::memcpy(&new_values[line].words[i], &values[line].words[i], 2);
    }
  }
}

// Copies come after the writes and in order, so that a sequence can take over tokens of this same step.
template <class F>
void store_batch(Threads& threads, const float* qkv, int heads, const KvPages& cache, const Batch& batch) {
  const int64_t size = cache.head_dim, width = (heads + 2 * cache.heads) * size;
  std::vector<std::pair<int, int>> places(batch.rows);
  for (const Span& span : batch.spans) {
    for (int i = 0, at = span.position; i < span.rows; i++, at++) {
      places[span.first_row + i] = {span.pages[at / kPageTokens], at % kPageTokens};
    }
  }
  threads.for_rows(batch.rows, 2 * cache.heads * size, [&](int64_t row) {
    for (int head = 0; head < cache.heads; head++) {
      const float* key = qkv + row * width + (heads + head) * size;
      store_token<F>(cache, places[row].first, places[row].second, head, key, key + cache.heads * size);
    }
  });
  threads.run(batch.copies.empty() ? 0 : cache.heads, [&](int head) {
    for (const PageCopy& copy : batch.copies) copy_tokens<F>(cache, copy, head);
  });
}
