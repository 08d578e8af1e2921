// What every kernel variant offers. Arrays are dense and row-major; shapes are checked in python/.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "matrix.h"
#include "threads.h"

namespace isobatch {

// Raise this with any change to the order of roundings. docs/numerics.md describes the current one.
constexpr int kNumericsVersion = 1;

constexpr int kPageTokens = kStrip;  // a page's keys are one strip of a packed matrix
constexpr int kKeyBlock = 64;        // keys folded into the softmax at a time
constexpr int kBlockPages = kKeyBlock / kPageTokens;
constexpr int kMaxHeadDim = 512;

// down(silu(gate x) * up x). The strips of `gate_up` alternate between gate and up.
struct Expert {
  Matrix gate_up, down;
};

// One layer's keys and values: [page][head][keys, values][page_lines()].
struct KvPages {
  Line* lines;
  Format format;
  int pages, heads, head_dim;

  int64_t page_lines() const { return round_up(head_dim, kStrip) / depth_of(format); }
  Line* keys(int page, int head) const { return lines + (int64_t(page) * heads + head) * 2 * page_lines(); }
  Line* values(int page, int head) const { return keys(page, head) + page_lines(); }
};

// The first `tokens` slots of a shared page, taken over by a sequence that continues differently.
struct PageCopy {
  int32_t source, target, tokens;
};

// One sequence's share of a step: `rows` consecutive tokens, the first of them at `position`.
struct Span {
  int first_row, rows, position;
  bool causal;
  std::vector<int32_t> pages;
};

struct Batch {
  int rows = 0;
  std::vector<Span> spans;  // best sorted by their pages, which puts those that share a prefix together
  std::vector<PageCopy> copies;
  int page_limit = 0;  // above every page named
};

// How to choose one row's next token.
struct Draw {
  float temperature = 0, top_p = 1, min_p = 0;
  int top_k = 0;
  uint64_t seed = 0, choice = 0, position = 0;
  float repetition = 1, frequency = 0, presence = 0;
  std::vector<int32_t> prompt, generated, bias_tokens;
  std::vector<float> bias_values;
  const uint8_t* allowed = nullptr;  // a bit for each token, lowest first; null allows all
};

// For each row: the log probability of one token, and the `top` likeliest tokens with theirs.
struct Scores {
  int top;
  float* logprobs;
  int32_t* top_tokens;
  float* top_logprobs;
};

struct Variant {
  const char* name;
  void (*linear)(Threads&, const float* x, int rows, const Matrix&, float* out);
  void (*mlp)(Threads&, const float* x, int rows, const Matrix& up, const Matrix& down, float* out);
  void (*experts)(Threads&, const float* x, int rows, const int32_t* choices, int slots,
                  const std::vector<Expert>&, float* out);
  void (*route)(Threads&, const float* logits, int rows, int experts, int slots, int32_t* choices,
                float* weights);
  void (*combine)(Threads&, const float* outputs, const float* weights, int rows, int slots, int width,
                  float* out);
  void (*add_scaled)(Threads&, float* x, const float* y, int rows, int width, float scale);
  void (*divide)(Threads&, float* x, int rows, int width, float divisor);
  void (*rms_norm)(Threads&, const float* x, const float* weight, int rows, int width, float eps, float* out);
  void (*layer_norm)(Threads&, const float* x, const float* weight, const float* bias, int rows, int width,
                     float eps, float* out);
  void (*mean_rows)(Threads&, const float* x, const int32_t* starts, int count, int width, float* out);
  void (*unit_length)(Threads&, const float* x, int rows, int width, float* out);
  void (*rotate)(Threads&, float* x, int rows, int width, const float* table, int heads, int head_dim);
  void (*attention)(Threads&, const float* qkv, int heads, const KvPages&, const Batch&, float scale,
                    float* out);
  void (*score)(Threads&, const float* logits, int vocab, const int32_t* rows, const int32_t* tokens,
                int count, const Scores&);
  void (*sample)(Threads&, const float* logits, int vocab, const int32_t* rows, const std::vector<Draw>&,
                 int32_t* tokens);
  // Runs product arithmetic from registers alone, and returns how many operations that was.
  double (*spin)(Threads&, Format, int64_t rounds);
  Quantise quantise_weights;
};

// The variants whose instructions this CPU has, fastest first. The last is the portable one.
std::vector<const Variant*> supported_variants();

// A hash of each kernel's output on fixed inputs. Every variant on every CPU must give the same list.
std::vector<std::pair<std::string, uint64_t>> self_check(const Variant&, Threads&);

}  // namespace isobatch
