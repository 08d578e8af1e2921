// Writing a step's keys and values into pages. Each number is rounded once to the format; nothing is summed.
//
// Both halves of a page are strips that a tile reads in place. Keys are one strip, with a lane for each
// token. Values are a strip for every 16 dimensions, with the tokens along K.
//
// Stored values are always finite. Attention multiplies the values that a row must not see by zero, and
// 0 * NaN there would let a later token, or a page's last owner, spoil the row. So a value out of range is
// stored as zero and its key as NaN, which fails exactly the rows that do attend to it.

template <class F>
INLINE void store_token(const KvPages& cache, int page, int offset, int head, const float* key,
                        const float* value) {
  constexpr int kDepth = F::kDepth;
  const bool finite = in_range(value, cache.value_dim);
  Line *keys = cache.keys(page, head), *values = cache.values(page, head) + offset / kDepth;
  for (int d = 0; d < cache.value_dim; d += kLanes) {
    Reg v = finite ? load(value + d, cache.value_dim - d) : Reg{};
    uint32_t* words = values[d / kStrip * (kPageTokens / kDepth)].words + d % kStrip;
    if constexpr (kDepth == 2) {
      const Bits pairs = Bits(load(words)), rounded = Bits(round_bf16(v));
      v = Reg(offset % 2 ? (pairs & 0xffff) | rounded : (pairs & 0xffff0000) | rounded >> 16);
    }
    store(words, v);
  }
  for (int d = 0; d < cache.head_dim; d += kLanes) {
    Reg k = finite ? load(key + d, cache.head_dim - d) : splat(kNan);
    if constexpr (kDepth == 2) {
      k = round_bf16(k);
      k = Reg(Bits(k) >> 16 | Bits(swap_lanes<1>(k)));  // whole pairs, in the even lanes
    }
    alignas(64) uint32_t lanes[kLanes];
    store(lanes, k);
    UNROLL for (int i = 0; i < kLanes; i += kDepth) keys[(d + i) / kDepth].words[offset] = lanes[i];
  }
}

template <class F>
void copy_tokens(const KvPages& cache, const PageCopy& copy, int head) {
  constexpr int kSteps = kPageTokens / F::kDepth;
  const Line *keys = cache.keys(copy.source, head), *values = cache.values(copy.source, head);
  Line *new_keys = cache.keys(copy.target, head), *new_values = cache.values(copy.target, head);
  for (int line = 0; line < cache.key_lines(); line++) {
    std::memcpy(new_keys + line, keys + line, copy.tokens * sizeof(uint32_t));
  }
  for (int line = 0; line < cache.value_lines(); line++) {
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
  const int64_t size = cache.head_dim, width = cache.row_width(heads);
  // Neighbouring tokens share words, so one thread writes all of a page.
  const std::vector<Piece> pieces = pieces_by_page(batch);
  threads.for_rows(int(pieces.size()), 8 * cache.heads * size, [&](int64_t p) {
    const Span& span = *pieces[p].span;
    for (int head = 0; head < cache.heads; head++) {
      for (int i = pieces[p].first; i < pieces[p].first + pieces[p].tokens; i++) {
        const float* keys = qkv + (span.first_row + i) * width + heads * size;
        const int at = span.position + i;
        store_token<F>(cache, span.pages[at / kPageTokens], at % kPageTokens, head, keys + head * size,
                       keys + cache.heads * size + head * cache.value_dim);
      }
    }
  });
  threads.run(batch.copies.empty() ? 0 : cache.heads, [&](int head) {
    for (const PageCopy& copy : batch.copies) copy_tokens<F>(cache, copy, head);
  });
}
