// Products with int4 weights: as they are where bytes multiply in pairs, and elsewhere expanded to int8.
//
// Order of summation: none matters, since the sums are exact integers. They are finished as those of int8.

using Shorts = int16_t __attribute__((vector_size(sizeof(Reg))));
using UnsignedShorts = uint16_t __attribute__((vector_size(sizeof(Reg))));

// One group of one register of channels.
struct Int4Group {
  Reg levels[int4::kGroupSteps];  // signed bytes
  Reg multiplier;                 // in both halves of each lane

  INLINE void decode(const Line* strip, int group, int lane) {
    const Reg table = byte_table(int4::kLevels);
    UNROLL for (int line = 0; line < 2; line++) {
      const Bits codes = Bits(load(strip[int4::level_line(group) + line].words + lane));
      levels[2 * line] = look_up(table, Reg(codes & 0x0f0f0f0f));
      levels[2 * line + 1] = look_up(table, Reg(codes >> 4 & 0x0f0f0f0f));
    }
    alignas(16) static constexpr int8_t kFirstBytes[16] = {0, 0, 0, 0, 4,  4,  4,  4,
                                                           8, 8, 8, 8, 12, 12, 12, 12};
    const Bits codes = Bits(load(strip[int4::multiplier_line(group)].words + lane));
    const Reg code = Reg(codes >> group % int4::kBlockGroups * 4 & 15);
    multiplier =
        Reg(Shorts(look_up(look_up(byte_table(int4::kMultipliers), code), byte_table(kFirstBytes))) >> 8);
  }
};

#ifdef MULTIPLIES_LEVELS
// Rows that pass a group of weights while it is in registers. Their sums stay in L1.
constexpr int kInt4Rows = 32;
// Registers of channels. Each takes five for its group, and one for a sum.
constexpr int kInt4Columns = kAccumulators / 6;

// Nine instructions for what takes sixteen in int8. No 16-bit sum passes 8 * 255 * 10.
template <int kColumns>
__attribute__((noinline)) void int4_tile(const int8_t* const* rows, int count, const Matrix& matrix,
                                         int strip, Prefetch& prefetch, float* sums) {
  const Line* first = matrix.strip(strip);
  const int64_t stride = matrix.strip_lines();
  const int groups = matrix.steps() / int4::kGroupSteps;
  const Line *next = prefetch.next, *end = prefetch.end;
  for (unsigned group = 0; group < unsigned(groups); group++) {
    for (const Line* stop = std::min(end, next + prefetch.lines); next < stop; next++)
      __builtin_prefetch(next, 0, 2);
    Int4Group weights[kColumns];
    UNROLL for (int c = 0; c < kColumns; c++) weights[c].decode(first + c / kRegs * stride, group,
                                                                c % kRegs * kLanes);
    float* own = sums;
    PRAGMA(GCC unroll 1)
    for (int r = 0; r < count; r++, own += kPanel) {
      const int8_t* row = rows[r] + group * int4::kGroupInputs;
      Shorts partial[kColumns];
      UNROLL for (int i = 0; i < int4::kGroupSteps; i++) {
        const Reg x = splat_word(row + 4 * i);
        UNROLL for (int c = 0; c < kColumns; c++) {
          Reg sum = byte_pair_products(x, weights[c].levels[i]);
          if (i) sum = Reg(Shorts(sum) + partial[c]);
          hide(sum);
          partial[c] = Shorts(sum);
        }
      }
      UNROLL for (int c = 0; c < kColumns; c++)
          store(own + c * kLanes,
                add_short_products(Reg(partial[c]), weights[c].multiplier, load(own + c * kLanes)));
    }
  }
  prefetch.next = next;
}

template <class RowOf, class Finish>
void product_of_levels(const ProductTask& task, const RowOf& row_of, const Finish& finish) {
  constexpr int kStrips = kInt4Columns / kRegs;
  const Matrix& matrix = *task.group.matrix;
  const int first_row = task.group.first_row, end_row = first_row + task.group.rows;
  const int end_strip = std::min(matrix.strips(), task.end_panel * kPanelStrips);
  const int blocks = int(ceil_div(task.group.rows, kInt4Rows)),
            height = int(ceil_div(task.group.rows, blocks));
  const int turns = blocks * kPanelStrips / kStrips * matrix.steps() / int4::kGroupSteps;
  alignas(64) float sums[kInt4Rows][kPanel];
  for (int strip = task.first_panel * kPanelStrips; strip < end_strip; strip += kPanelStrips) {
    const int strips = std::min(kPanelStrips, end_strip - strip);
    Prefetch ahead = strips_after(task, strip, kPanelStrips, end_strip);
    ahead.lines = int(ceil_div(ahead.end - ahead.next, turns));
    for (int row = first_row; row < end_row; row += height) {
      const int count = std::min(height, end_row - row);
      const int8_t* rows[kInt4Rows];
      for (int r = 0; r < count; r++) rows[r] = row_of(row + r);
      std::memset(sums, 0, count * sizeof sums[0]);
      int s = 0;
      for (; s + kStrips <= strips; s += kStrips)
        int4_tile<kInt4Columns>(rows, count, matrix, strip + s, ahead, sums[0] + s * kStrip);
      for (; s < strips; s++) int4_tile<kRegs>(rows, count, matrix, strip + s, ahead, sums[0] + s * kStrip);
      for (int r = 0; r < count; r++) finish(row + r, rows[r], sums[r], strip);
    }
  }
}
#else
// The strips as int8, one after the other. They last until this thread's next.
__attribute__((noinline)) const Line* expand(const Matrix& matrix, int first, int end) {
  static thread_local std::vector<Line> memory;
  const int steps = matrix.steps();
  if (memory.size() < size_t(end - first) * steps) memory.resize(size_t(end - first) * steps);
  Line* out = memory.data();
  for (int strip = first; strip < end; strip++) {
    const Line* codes = matrix.strip(strip);
    for (int group = 0; group < steps / int4::kGroupSteps; group++, out += int4::kGroupSteps) {
      UNROLL for (int lane = 0; lane < kStrip; lane += kLanes) {
        Int4Group weights;
        weights.decode(codes, group, lane);
        // Two bytes share a multiplication. With 128 added neither is negative, so nothing carries between
        // them.
        const UnsignedShorts multiplier = UnsignedShorts(weights.multiplier),
                             offset = 0x8080 - 0x8080 * multiplier;
        UNROLL for (int i = 0; i < int4::kGroupSteps; i++)
            store(out[i].words + lane,
                  Reg(((UnsignedShorts(weights.levels[i]) ^ 0x8080) * multiplier + offset) ^ 0x8080));
      }
    }
  }
  return memory.data();
}
#endif

// Some strips, one after the other, in the form that a tile or a matrix unit reads.
template <class F>
INLINE const Line* lines_of(const Matrix& matrix, int first, [[maybe_unused]] int end) {
#ifndef MULTIPLIES_LEVELS
  if constexpr (std::is_same_v<F, Int4>) return expand(matrix, first, end);
#endif
  return matrix.strip(first);
}
