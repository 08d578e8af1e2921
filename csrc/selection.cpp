#include "selection.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "scalar.h"

namespace isobatch {
namespace {

constexpr int kFewValues = 64;

// Larger for a larger value, and among equal values for a lower index. Every NaN ranks as infinity.
uint64_t rank_of(float value, int index) {
  const uint32_t bits = value == value ? to_bits(value + 0.0f) : 0x7f800000;
  return uint64_t(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | uint32_t(~index);
}

int32_t index_of(uint64_t rank) { return int32_t(~uint32_t(rank)); }

// Probabilities become integers, whose sums are exact. 2^40 leaves room for 2^23 tokens.
uint64_t mass_of(float weight) { return uint64_t(int64_t(weight * 0x1p40f)); }

// The `count` highest ranks, highest first.
std::vector<uint64_t> top_ranks(const float* values, int size, int count) {
  std::vector<uint64_t> ranks;
  ranks.reserve(2 * size_t(count));
  float floor = -__builtin_inff();
  for (int i = 0; i < size; i++) {
    if (values[i] < floor) continue;
    ranks.push_back(rank_of(values[i], i));
    if (ranks.size() < 2 * size_t(count)) continue;
    std::nth_element(ranks.begin(), ranks.begin() + count - 1, ranks.end(), std::greater<>());
    ranks.resize(count);
    floor = values[index_of(ranks.back())];
  }
  std::sort(ranks.begin(), ranks.end(), std::greater<>());
  ranks.resize(count);
  return ranks;
}

// The lowest rank in the smallest set of best tokens whose mass reaches `wanted`. It halves the candidates
// each round, where sorting a flat distribution would cost more than the model's own step.
uint64_t nucleus_floor(std::vector<uint64_t>& ranks, const float* weights, uint64_t wanted) {
  auto begin = ranks.begin(), end = ranks.end();
  while (end - begin > 1) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, std::greater<>());
    uint64_t mass = 0;
    for (auto rank = begin; rank != middle; ++rank) mass += mass_of(weights[index_of(*rank)]);
    if (mass >= wanted) {
      end = middle;
    } else {
      wanted -= mass;
      begin = middle;
    }
  }
  return *begin;
}

// The lowest rank that top-k and top-p keep.
uint64_t lowest_rank(const SamplingParams& params, const float* logits, const float* weights, int vocab) {
  const bool by_count = params.top_k > 0 && params.top_k < vocab;
  std::vector<uint64_t> ranks;
  if (by_count) ranks = top_ranks(logits, vocab, params.top_k);
  if (params.top_p >= 1) return by_count ? ranks.back() : 0;
  if (!by_count) {
    ranks.resize(vocab);
    for (int i = 0; i < vocab; i++) ranks[i] = rank_of(logits[i], i);
  }
  uint64_t total = 0;
  for (uint64_t rank : ranks) total += mass_of(weights[index_of(rank)]);
  return nucleus_floor(ranks, weights, uint64_t(double(total) * params.top_p));
}

// Calls visit(token, count) for each distinct token.
template <class Visit>
void for_counts(std::vector<int32_t> tokens, const Visit& visit) {
  std::sort(tokens.begin(), tokens.end());
  for (auto run = tokens.begin(); run != tokens.end();) {
    const auto end = std::upper_bound(run, tokens.end(), *run);
    visit(*run, float(end - run));
    run = end;
  }
}

}  // namespace

void top_indices(const float* values, int size, int count, int32_t* out) {
  if (count == 0) return;
  if (size > kFewValues) {
    for (uint64_t rank : top_ranks(values, size, count)) *out++ = index_of(rank);
    return;
  }
  // Among a router's few logits, counting the better ones beats sorting, whose branches cannot be predicted.
  int32_t keys[kFewValues], order[kFewValues];
  for (int i = 0; i < size; i++) keys[i] = int32_t(rank_of(values[i], i) >> 32 ^ 0x80000000);
  for (int i = 0; i < size; i++) {
    int32_t better = 0;
    for (int j = 0; j < size; j++) better += keys[j] > keys[i] - (j < i);
    order[better] = i;
  }
  std::copy_n(order, count, out);
}

bool adjusts_logits(const SamplingParams& params) {
  return !params.bias_tokens.empty() || params.repetition != 1 || params.frequency != 0 ||
         params.presence != 0;
}

void adjust_logits(const SamplingParams& params, float* logits) {
  for (size_t i = 0; i < params.bias_tokens.size(); i++)
    logits[params.bias_tokens[i]] += params.bias_values[i];
  if (params.repetition != 1) {
    std::vector<int32_t> seen = params.prompt;
    seen.insert(seen.end(), params.generated.begin(), params.generated.end());
    for_counts(std::move(seen), [&](int32_t token, float) {
      logits[token] =
          logits[token] > 0 ? logits[token] / params.repetition : logits[token] * params.repetition;
    });
  }
  for_counts(params.generated, [&](int32_t token, float count) {
    logits[token] -= count * params.frequency + params.presence;
  });
}

int32_t sample_token(const SamplingParams& params, const float* logits, const float* weights, int vocab) {
  const uint64_t floor = lowest_rank(params, logits, weights, vocab);
  const auto kept_mass = [&](int i) {
    return weights[i] >= params.min_p && (floor == 0 || rank_of(logits[i], i) >= floor) ? mass_of(weights[i])
                                                                                        : 0;
  };
  uint64_t total = 0;
  for (int i = 0; i < vocab; i++) total += kept_mass(i);
  const uint64_t random = mix(mix(mix(params.seed) + params.choice) + params.position);
  const uint64_t target = uint64_t((unsigned __int128)random * total >> 64);
  int token = 0;
  for (uint64_t passed = kept_mass(0); passed <= target && token + 1 < vocab;) passed += kept_mass(++token);
  return token;
}

}  // namespace isobatch
