// Products on a matrix unit.
//
// Order of summation: that of matrix_unit.h. The sums are then finished as those of a tile are.

#ifdef HAS_MATRIX_UNIT
// Weights that stay in L2 while all of a task's rows pass over them.
constexpr int64_t kChunkBytes = 128 << 10;

// Two bands of rows, whose sums for one panel wait to be finished.
struct Pending {
  alignas(64) float sums[2 * MatrixUnit::kMostHeight][kPanel];
  int first = 0, next = 0, end = 0, strip = 0;
};

// finish(i, sums, strip) takes the sums of the task's row i for the panel at `strip`. The vector units finish
// one block, a few rows at a time, while the matrix unit multiplies the next.
template <class F, class Finish>
void multiply_on_unit(const ProductTask& task, const int8_t* operands, int64_t stride, const Finish& finish) {
  const Matrix& matrix = *task.group.matrix;
  const int rows = task.group.rows, steps = matrix.steps();
  const int end_strip = std::min(matrix.strips(), task.end_panel * kPanelStrips);
  // Every band has one height, so the last ones overlap instead of reading past the rows.
  const int blocks = int(ceil_div(rows, 2 * MatrixUnit::kMostHeight)),
            height = int(ceil_div(rows, 2 * blocks));
  const int chunk = kPanelStrips * int(std::max<int64_t>(1, kChunkBytes / (kPanel * 4 * steps)));
  const int turns = kPanelStrips / 2 * steps / MatrixUnit::kSteps, share = int(ceil_div(2 * height, turns));
  const MatrixUnit unit(height);
  Pending both[2], *old = &both[0], *fresh = &both[1];
  const auto drain = [&](int count) __attribute__((always_inline)) {
    const int stop = std::min(old->end, old->next + count);
    for (int row = old->next; row < stop; row++) finish(row, old->sums[row - old->first], old->strip);
    old->next = stop;
  };
  for (int first = task.first_panel * kPanelStrips; first < end_strip; first += chunk) {
    const int end = std::min(end_strip, first + chunk);
    Line* lines = std::is_same_v<F, Int4> ? panel_memory(chunk * steps) : matrix.strip(first);
    for (int s = first; std::is_same_v<F, Int4> && s < end; s++)
      decode_strip(matrix.strip(s), steps, lines + (s - first) * steps);
    Prefetch ahead = strips_after(task, first, chunk, end_strip);
    ahead.lines = int(ceil_div(ahead.end - ahead.next, ceil_div(end - first, kPanelStrips) * blocks * turns));
    for (int row = 0; row < rows; row += 2 * height) {
      const int upper = std::min(row, rows - height), lower = std::min(row + height, rows - height);
      for (int strip = first; strip < end; strip += kPanelStrips) {
        for (int s = strip; s < std::min(end, strip + kPanelStrips); s += 2) {
          const Line *left = lines + (s - first) * steps, *right = s + 1 < end ? left + steps : left;
          unit.clear();
          for (int step = 0; step < steps; step += MatrixUnit::kSteps) {
            unit.add<F>(operands + upper * stride + 4 * step, operands + lower * stride + 4 * step, stride,
                        left + step, right + step);
            ahead.burst();
            drain(share);
          }
          const int column = (s - strip) * kStrip;
          unit.store(fresh->sums[0] + column, fresh->sums[lower - upper] + column, sizeof fresh->sums[0]);
        }
        drain(2 * height);
        fresh->first = upper, fresh->next = row, fresh->end = lower + height, fresh->strip = strip;
        std::swap(old, fresh);
      }
    }
  }
  drain(2 * height);
}

// The unit loads rows that are evenly spaced, so those of an expert are first copied together.
template <class F, class RowOf, class Finish>
void product_on_unit(const ProductTask& task, const RowOf& row_of, const Finish& finish) {
  using Operand = typename F::Operand;
  const int first = task.group.first_row, rows = task.group.rows;
  const int64_t stride = Operands<F>::stride_for(task.group.matrix->inputs) * sizeof(Operand);
  const auto bytes_of = [&](int r) { return reinterpret_cast<const int8_t*>(row_of(first + r)); };
  const int8_t* operands = bytes_of(0);
  bool even = true;
  for (int r = 1; even && r < rows; r++) even = bytes_of(r) == operands + r * stride;
  if (!even) {
    static thread_local std::vector<Line> memory;
    if (memory.size() * sizeof(Line) < size_t(rows * stride)) memory.resize(rows * stride / sizeof(Line));
    int8_t* copies = reinterpret_cast<int8_t*>(memory.data());
    for (int r = 0; r < rows; r++) {
      const int8_t *from = bytes_of(r), *later = bytes_of(std::min(r + 2, rows - 1));
      for (int i = 0; i < stride; i += sizeof(Line))
        __builtin_prefetch(later + i), store(copies + r * stride + i, load(from + i));
    }
    operands = copies;
  }
  multiply_on_unit<F>(
      task, operands, stride, [&](int r, float* sums, int strip) __attribute__((always_inline)) {
        finish(first + r, reinterpret_cast<const Operand*>(operands + r * stride), sums, strip);
      });
}
#endif
