// The products of attention: evenly spaced rows against pages, on whichever unit suits the format.
//
// Order of summation: that of the format's tile.

template <class F, bool = kOnUnit<F>>
struct Multiplier {
  static constexpr int kRows = 2 * kTileRows;  // that are folded at a time
  static constexpr int kSlack = 0;             // rows past the last that may be read

  INLINE void expect(int) {}

  __attribute__((noinline)) void operator()(const typename F::Operand* rows, int64_t stride, int count,
                                            const Strips& right, Panel out) {
    Prefetch none;
    for (int first = 0, height; first < count; first += height) {
      height = next_tile_rows(count - first);
      const typename F::Operand* starts[kTileRows];
      for (int r = 0; r < height; r++) starts[r] = rows + (first + r) * stride;
      tile<std::conditional_t<kQuantised<F>, Int8Steps, F>>(starts, height, right, none, out + first);
    }
  }
};

#ifdef HAS_MATRIX_UNIT
template <class F>
struct Multiplier<F, true> {
  static constexpr int kRows = 2 * MatrixUnit::kMostHeight, kSlack = 8;

  MatrixUnit unit{kSlack / 2};

  // The next calls have `count` rows, or twice as many. A new height is slow to set, so there are only four.
  INLINE void expect(int count) { unit.resize(int(round_up(count, kSlack)) / 2); }

  // It takes whole tiles along K. Past the strips' end the rows must hold zeros, against any finite weights.
  __attribute__((noinline)) void operator()(const typename F::Operand* rows, int64_t stride, int count,
                                            const Strips& right, Panel out) {
    // A tile's lines are evenly spaced, so the pages of values are first copied together.
    Line joined[kPanelStrips][kKeyBlock / F::kDepth];
    const Line* strips[kPanelStrips];
    const bool paged = right.steps == kPageTokens / F::kDepth;
    for (int s = 0; s < right.count; s++) {
      strips[s] = paged ? joined[s] : right.starts[0][s];
      for (int run = 0; paged && run < right.runs; run++)
        std::memcpy(joined[s] + run * right.steps, right.starts[run][s],
                    kPageTokens / F::kDepth * sizeof(Line));
    }
    const int height = unit.height;
    for (int first = 0; first < count; first += 2 * height) {
      const typename F::Operand *upper = rows + first * stride, *lower = upper + height * stride;
      for (int s = 0; s < right.count; s += 2) {
        const Line *left = strips[s], *other = strips[std::min(s + 1, right.count - 1)];
        unit.clear();
        for (int step = 0; step < right.runs * right.steps; step += MatrixUnit::kSteps) {
          unit.add<F>(upper + step * F::kDepth, lower + step * F::kDepth, stride * sizeof *rows, left + step,
                      other + step);
        }
        unit.store(out[first] + s * kStrip, out[first + height] + s * kStrip, sizeof out[0]);
      }
    }
  }
};
#endif
