// Threaded products of groups of rows with packed matrices.
//
// Order of summation: the chain of tile.h, then int8's scales, and then the bias, if any, in one addition.

// Rows in the form that a tile reads.
template <class F>
struct Operands {
  using Operand = typename F::Operand;
  int64_t stride;
  Scratch memory;

  // The extra line keeps the rows of a tile in different cache sets, and holds int8's scale.
  Operands(int64_t rows, int width)
      : stride(round_up(width, kSmallestMix) + sizeof(Line) / sizeof(Operand)),
        memory(rows * stride * sizeof(Operand)) {}

  Operand* row(int64_t index) const { return memory.as<Operand>() + index * stride; }

  void fill(Threads& threads, const float* x, int rows, int width, int64_t x_stride) const {
    threads.for_rows(rows, width * F::kDepth, [&](int64_t r) {
      if constexpr (std::is_same_v<F, Int8>) {
        F::put_row(row(r), x + r * x_stride, width);
      } else {
        put_row<F>(row(r), x + r * x_stride, width);
      }
    });
  }
};

// The weights that a task reads after the panel at `strip`, to be fetched while the rows pass over that one.
INLINE Prefetch panel_after(const ProductTask& task, int strip, int end_strip) {
  const Matrix* matrix = task.group.matrix;
  int first = strip + kPanelStrips;
  if (first >= end_strip) {
    if (!task.group.next || end_strip < matrix->strips()) return {};
    matrix = task.group.next, first = 0, end_strip = matrix->strips();
  }
  const Line *begin = matrix->strip(first), *end = matrix->strip(std::min(end_strip, first + kPanelStrips));
  const int tiles = int(ceil_div(task.group.rows, kTileRows));
  const int calls = tiles * kPanelStrips / strips_at_once(int(ceil_div(task.group.rows, tiles)));
  return {begin, end,
          int(ceil_div(end - begin, std::max(1, task.group.matrix->steps() / kBurstSteps) * calls))};
}

// row_of(i) is the operand of row i. emit(i, channel, sums, strips) receives its outputs a panel at a time.
template <class F, class RowOf, class Emit>
void run_product(const ProductTask& task, const RowOf& row_of, const Emit& emit) {
  const Matrix& matrix = *task.group.matrix;
  const int first_row = task.group.first_row, end_row = first_row + task.group.rows;
  const int end_strip = std::min(matrix.strips(), task.end_panel * kPanelStrips);
  alignas(64) TileOutput sums;
  for (int strip = task.first_panel * kPanelStrips; strip < end_strip; strip += kPanelStrips) {
    Strips right = {{}, std::min(kPanelStrips, end_strip - strip), 1, matrix.steps()};
    for (int s = 0; s < right.count; s++) right.starts[0][s] = matrix.strip(strip + s);
    Prefetch prefetch = panel_after(task, strip, end_strip);
    for (int row = first_row, count; row < end_row; row += count) {
      count = next_tile_rows(end_row - row);
      const typename F::Operand* rows[kTileRows];
      for (int r = 0; r < count; r++) rows[r] = row_of(row + r);
      tile<F>(rows, count, right, prefetch, sums);
      for (int r = 0; r < count; r++) {
        if constexpr (std::is_same_v<F, Int8>)
          F::rescale(sums[r], right.count * kStrip, rows[r], matrix, strip * kStrip);
        for (int i = 0; matrix.bias && i < right.count * kStrip; i += kLanes) {
          store(sums[r] + i, load(sums[r] + i) + load(matrix.bias + strip * kStrip + i));
        }
        emit(int64_t(row + r), strip * kStrip, sums[r], right.count);
      }
    }
  }
}

template <class F, class RowOf, class Emit>
void products(Threads& threads, const std::vector<Group>& groups, const RowOf& row_of, const Emit& emit) {
  const std::vector<ProductTask> tasks = plan_products(groups, threads.count());
  threads.run(int(tasks.size()), [&](int i) { run_product<F>(tasks[i], row_of, emit); });
}

// Copies one panel of outputs into a row that ends `left` channels on.
INLINE void store_panel(float* to, const float* sums, int left) {
  if (left >= kPanel) {
    UNROLL for (int i = 0; i < kPanel; i += kLanes) store(to + i, load(sums + i));
  } else {
    std::copy_n(sums, left, to);
  }
}
