// How products and attention are cut into tasks. Cuts fall between outputs, so they change time, never bits.
#pragma once

#include <vector>

#include "kernels.h"

namespace isobatch {

// Consecutive rows that share one matrix.
struct Group {
  const Matrix* matrix;
  int first_row, rows;
};

struct ProductTask {
  Group group;
  int first_panel, end_panel;
};

std::vector<ProductTask> plan_products(const std::vector<Group>& groups, int threads);

// Tokens `first` to `first + tokens` of a span, against a range of key heads.
struct AttentionTask {
  const Span* span;
  int first, tokens, first_head, end_head;
};

// `group` is the number of query heads to a key head.
std::vector<AttentionTask> plan_attention(const Batch&, int kv_heads, int group, int threads);

}  // namespace isobatch
