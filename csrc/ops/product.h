// Threaded products of groups of rows with packed matrices.
//
// Order of summation: the chain of tile.h, and then the bias, if any, in one addition.

// Rows in the form that a tile reads.
template <class F>
struct Operands {
  using Operand = typename F::Operand;
  int64_t stride;
  Scratch memory;

  // The extra line keeps the rows of a tile in different cache sets.
  Operands(int64_t rows, int width)
      : stride(round_up(width, 2 * kStrip) + sizeof(Line) / sizeof(Operand)),
        memory(rows * stride * sizeof(Operand)) {}

  Operands(Threads& threads, const float* x, int rows, int width) : Operands(rows, width) {
    threads.for_rows(rows, width, [&](int64_t r) { put_row<F>(row(r), x + r * width, width); });
  }

  Operand* row(int64_t index) const { return memory.as<Operand>() + index * stride; }
};

// row_of(i) is the operand of row i. emit(i, channel, sums, strips) receives its outputs a panel at a time.
template <class F, class RowOf, class Emit>
void run_product(const ProductTask& task, const RowOf& row_of, const Emit& emit) {
  const Matrix& matrix = *task.group.matrix;
  const int first_row = task.group.first_row, end_row = first_row + task.group.rows;
  const int end_strip = std::min(matrix.strips(), task.end_panel * kPanelStrips);
  const int tiles = int(ceil_div(task.group.rows, kTileRows));
  alignas(64) TileOutput sums;
  for (int strip = task.first_panel * kPanelStrips; strip < end_strip; strip += kPanelStrips) {
    Strips right = {{}, std::min(kPanelStrips, end_strip - strip), 1, matrix.steps()};
    for (int s = 0; s < right.count; s++) right.starts[0][s] = matrix.strip(strip + s);
    // The next panel arrives from memory while the rows pass over this one.
    Prefetch prefetch = {matrix.strip(strip + right.count),
                         matrix.strip(std::min(end_strip, strip + 2 * kPanelStrips)),
                         tiles * kRegs >= 4   ? 1
                         : tiles * kRegs >= 2 ? 2
                                              : 4};
    for (int row = first_row, count; row < end_row; row += count) {
      count = next_tile_rows(end_row - row);
      const typename F::Operand* rows[kTileRows];
      for (int r = 0; r < count; r++) rows[r] = row_of(row + r);
      tile<F>(rows, count, right, prefetch, sums);
      for (int r = 0; r < count; r++) {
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
  for (int i = 0; i < std::min(left, kPanel); i += kLanes) store(to + i, load(sums + i), left - i);
}
