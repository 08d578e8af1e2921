// Writing a step's keys and values into pages. Each number is rounded once to the format; nothing is summed.
// In int8 a key is mixed and scaled as quantise.h does it. A value is scaled in the same way, but not mixed.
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

template <class Put>
INLINE float quantise_head(const float* x, int size, int offset, const Put& put) {
  alignas(64) float work[kMaxHeadDim];
  return quantise_in<Rounding::in_blocks, kHeadMix>(work, x, size, offset, put);
}

template <>
INLINE void store_token<Int8>(const KvPages& cache, int page, int offset, int head, const float* key,
                              const float* value) {
  TokenScales& scales = *cache.scales(page, head);
  Line *keys = cache.keys(page, head), *values = cache.values(page, head) + offset / 4;
  Largest sizes;
  for (int d = 0; d < cache.value_dim; d += kLanes) sizes.add(load(value + d, cache.value_dim - d));
  const float largest = sizes.value();
  const bool kept = largest >= kTiny && largest < kHuge;
  const float factor = 127 / largest;
  const int shift = offset % 4 * 8;
  for (int d = 0; d < cache.value_dim; d += kLanes) {
    const Bits byte = kept ? Bits(load(value + d, cache.value_dim - d) * factor + kShifter) & 0xff : Bits{};
    uint32_t* words = values[d / kStrip * (kPageTokens / 4)].words + d % kStrip;
    store(words, Reg((Bits(load(words)) & ~(0xffu << shift)) | byte << shift));
  }
  scales.values[offset] = kept ? largest / 127 : 0;

  Reg totals = {};
  const float scale = quantise_head(key, cache.head_dim, 0, [&](int d, const Rounded& q) {
    uint32_t words[bounded::kGroupSteps];
    store_bytes(reinterpret_cast<int8_t*>(words), q);
    UNROLL for (int i = 0; i < bounded::kGroupSteps; i++) keys[d / 4 + i].words[offset] = words[i];
    UNROLL for (int r = 0; r < kGroupRegs; r++) totals += Reg(q[r]) - kShifter;
  });
  scales.keys[offset] = largest < kHuge ? scale : kNan;
  scales.key_totals[offset] = int32_t(sum_lanes(totals));
}

template <class F>
void copy_tokens(const KvPages& cache, const PageCopy& copy, int head) {
  constexpr int kSteps = kPageTokens / F::kDepth;
  const Line *keys = cache.keys(copy.source, head), *values = cache.values(copy.source, head);
  Line *new_keys = cache.keys(copy.target, head), *new_values = cache.values(copy.target, head);
  for (int line = 0; line < cache.key_lines; line++) {
    std::memcpy(new_keys + line, keys + line, copy.tokens * sizeof(uint32_t));
  }
  for (int line = 0; line < cache.value_lines; line++) {
    const int left = copy.tokens - line % kSteps * F::kDepth;
    if (left >= F::kDepth) {
      new_values[line] = values[line];
    } else if (left > 0) {  // The word's later tokens belong to the new owner.
      for (int i = 0; i < kStrip; i++)
        std::memcpy(&new_values[line].words[i], &values[line].words[i], left * 4 / F::kDepth);
    }
  }
  for (int64_t line = cache.key_lines + cache.value_lines; line < cache.head_lines; line++)
    std::memcpy(new_keys + line, keys + line, copy.tokens * sizeof(uint32_t));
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
