// Threaded products of groups of rows with packed matrices.
//
// Order of summation: the chain of tile.h, then int8's scales, and then the bias, if any, in one addition.

// On Intel, widening 16 weights takes the place of an FMA. From so many rows on, it is quicker to widen a
// panel once and read twice the bytes: by 6% at 128 rows, where 64 gained nothing.
constexpr int kRowsToWiden = 96;

// Points the strips at a wide copy, which lasts until this thread's next.
INLINE void widen(Strips& right) {
  static thread_local std::vector<Line> memory;
  const size_t stride = 2 * right.steps + 16;  // The strips start in different cache sets.
  if (memory.size() < kPanelStrips * stride) memory.resize(kPanelStrips * stride);
  for (int s = 0; s < right.count; s++) {
    Line* wide = memory.data() + s * stride;
    const Line* narrow = std::exchange(right.starts[0][s], wide);
    for (int i = 0; i < 2 * right.steps; i += 2)
      store(wide + i, Bf16::right(narrow[i / 2].words, 0)),
          store(wide + i + 1, Bf16::right(narrow[i / 2].words, 1));
  }
}

// finish(i, the operand of row i, sums, strip) takes a row's sums for the panel at `strip`.
template <class F, class RowOf, class Finish>
void product_in_tiles(const ProductTask& task, const RowOf& row_of, const Finish& finish) {
  const Matrix& matrix = *task.group.matrix;
  const int first_row = task.group.first_row, end_row = first_row + task.group.rows;
  const int end_strip = std::min(matrix.strips(), task.end_panel * kPanelStrips);
  const int tiles = int(ceil_div(task.group.rows, kTileRows));
  const int calls = tiles * kPanelStrips / strips_at_once(int(ceil_div(task.group.rows, tiles)));
  alignas(64) TileOutput sums;
  for (int strip = task.first_panel * kPanelStrips; strip < end_strip; strip += kPanelStrips) {
    Strips right = {{}, std::min(kPanelStrips, end_strip - strip), 1, matrix.steps()};
    const Line* lines = lines_of<F>(matrix, strip, strip + right.count);
    for (int s = 0; s < right.count; s++) right.starts[0][s] = lines + s * matrix.steps();
    if constexpr (std::is_same_v<F, WideBf16>) widen(right);
    Prefetch ahead = strips_after(task, strip, kPanelStrips, end_strip);
    ahead.lines = int(ceil_div(ahead.end - ahead.next, std::max(1, matrix.steps() / kBurstSteps) * calls));
    for (int row = first_row, count; row < end_row; row += count) {
      count = next_tile_rows(end_row - row);
      const typename F::Operand* rows[kTileRows];
      for (int r = 0; r < count; r++) rows[r] = row_of(row + r);
      tile<std::conditional_t<kQuantised<F>, Int8, F>>(rows, count, right, ahead, sums);
      for (int r = 0; r < count; r++) finish(row + r, rows[r], sums[r], strip);
    }
  }
}

// row_of(i) is the operand of row i. emit(i, channel, sums, strips) receives its outputs a panel at a time.
template <class F, class RowOf, class Emit>
void run_product(const ProductTask& task, const RowOf& row_of, const Emit& emit) {
  const Matrix matrix = *task.group.matrix;
  const auto finish = [&](int64_t row, const typename F::Operand* operand, float* sums, int strip)
                          __attribute__((always_inline)) {
                            const int strips = std::min(kPanelStrips, matrix.strips() - strip);
                            if constexpr (kQuantised<F>)
                              F::rescale(sums, strips * kStrip, operand, matrix, strip * kStrip);
                            for (int i = 0; matrix.bias && i < strips * kStrip; i += kLanes)
                              store(sums + i, load(sums + i) + load(matrix.bias + strip * kStrip + i));
                            emit(row, strip * kStrip, sums, strips);
                          };
#ifdef HAS_MATRIX_UNIT
  if constexpr (kQuantised<F>) return product_on_unit<F>(task, row_of, finish);
#endif
  if constexpr (std::is_same_v<F, Bf16> && Bf16::kPasses == 2 && kLanes == kStrip) {
    if (task.group.rows >= kRowsToWiden) return product_in_tiles<WideBf16>(task, row_of, finish);
  }
#ifdef MULTIPLIES_LEVELS
  if constexpr (std::is_same_v<F, Int4>)
    product_of_levels(task, row_of, finish);
  else
#endif
    product_in_tiles<F>(task, row_of, finish);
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
