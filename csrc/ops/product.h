// Threaded products of groups of rows with packed matrices.
//
// Order of summation: that of the format's tile, then int8's scales, and then the bias, if any, in one
// addition.

// On Intel, widening 16 weights takes the place of an FMA. From so many rows on, it is quicker to widen a
// panel once and read twice the bytes: by 6% at 128 rows, where 64 gained nothing.
constexpr int kRowsToWiden = 96;

// From so many rows on, it is quicker to decode a panel of int4 once than in every tile.
constexpr int kRowsToDecode = 3 * kTileRows + 1;

// The same for adding the offset of bounded int8: by 3% at 240 rows on a Zen 3, where 48 lost 2%.
constexpr int kRowsToOffset = 96;

// These point the strips at a copy in the form that a tile reads.
INLINE void as_packed(Strips&) {}

INLINE void widen(Strips& right) {
  const size_t stride = 2 * right.steps + 16;  // The strips start in different cache sets.
  Line* wide = panel_memory(kPanelStrips * stride);
  for (int s = 0; s < right.count; s++, wide += stride) {
    const Line* narrow = std::exchange(right.starts[0][s], wide);
    for (int i = 0; i < right.steps; i++) {
      UNROLL for (int pass = 0; pass < 2; pass++)
          store(wide + 2 * i + pass, Bf16ByFma::right(narrow[i].words, pass));
    }
  }
}

INLINE void decode(Strips& right) {
  const size_t stride = right.steps / int4::kGroupSteps * kDecodedLines;
  Line* decoded = panel_memory(kPanelStrips * stride);
  for (int s = 0; s < right.count; s++, decoded += stride)
    decode_strip(std::exchange(right.starts[0][s], decoded), right.steps, decoded);
}

#ifdef SUMS_IN_16_BITS
INLINE void add_offset(Strips& right) {
  Line* copy = panel_memory(kPanelStrips * right.steps);
  for (int s = 0; s < right.count; s++, copy += right.steps) {
    const uint32_t* words = std::exchange(right.starts[0][s], copy)->words;
    for (int i = 0; i < right.steps * kStrip; i += kLanes)
      store(copy->words + i, OffsetWeights::right(words + i, 0));
  }
}
#endif

// finish(i, the operand of row i, sums, strip) takes a row's sums for the panel at `strip`.
template <class F, void prepare(Strips&) = as_packed, class RowOf, class Finish>
void product_in_tiles(const ProductTask& task, const RowOf& row_of, const Finish& finish) {
  const Matrix& matrix = *task.group.matrix;
  const int first_row = task.group.first_row, end_row = first_row + task.group.rows;
  const int end_strip = std::min(matrix.strips(), task.end_panel * kPanelStrips);
  const int tiles = int(ceil_div(task.group.rows, kTileRows));
  const int calls = tiles * kPanelStrips / strips_at_once<F>(int(ceil_div(task.group.rows, tiles)));
  alignas(64) float sums[kTileRows][kPanel];
  for (int strip = task.first_panel * kPanelStrips; strip < end_strip; strip += kPanelStrips) {
    Strips right = {{}, std::min(kPanelStrips, end_strip - strip), 1, matrix.steps()};
    for (int s = 0; s < right.count; s++) right.starts[0][s] = matrix.strip(strip + s);
    prepare(right);
    Prefetch ahead = strips_after(task, strip, kPanelStrips, end_strip);
    ahead.lines = int(ceil_div(ahead.end - ahead.next, std::max(1, matrix.steps() / kBurstSteps) * calls));
    for (int row = first_row, count; row < end_row; row += count) {
      count = next_tile_rows(end_row - row);
      const typename F::Operand* rows[kTileRows];
      for (int r = 0; r < count; r++) rows[r] = row_of(row + r);
      tile<F>(rows, count, right, ahead, sums);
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
  if constexpr (std::is_same_v<F, Coded>) {
    product_of_codes(task, row_of, finish);
  } else if constexpr (kOnUnit<F>) {
#ifdef HAS_MATRIX_UNIT
    product_on_unit<F>(task, row_of, finish);
#endif
#ifdef SUMS_IN_16_BITS
  } else if constexpr (std::is_same_v<F, BoundedInt8>) {
    task.group.rows >= kRowsToOffset
        ? product_in_tiles<Grouped<UnsignedWeights>, add_offset>(task, row_of, finish)
        : product_in_tiles<Grouped<OffsetWeights>>(task, row_of, finish);
  } else if constexpr (std::is_same_v<F, Int4>) {
    task.group.rows >= kRowsToDecode ? product_in_tiles<Grouped<DecodedLevels>, decode>(task, row_of, finish)
                                     : product_in_tiles<Grouped<PackedLevels>>(task, row_of, finish);
#else
  } else if constexpr (std::is_same_v<F, Int4>) {
    product_in_tiles<Int8Steps, decode>(task, row_of, finish);
#endif
  } else if constexpr (kQuantised<F>) {
    product_in_tiles<Int8Steps>(task, row_of, finish);
  } else if constexpr (std::is_base_of_v<Bf16ByFma, F> && kLanes == kStrip) {
    using Wide = std::conditional_t<std::is_same_v<F, Bf16>, WideBf16, Blocked<WideBf16>>;
    task.group.rows >= kRowsToWiden ? product_in_tiles<Wide, widen>(task, row_of, finish)
                                    : product_in_tiles<F>(task, row_of, finish);
  } else {
    product_in_tiles<F>(task, row_of, finish);
  }
}

template <class F, class RowOf, class Emit>
void products(Threads& threads, const std::vector<Group>& groups, const RowOf& row_of, const Emit& emit) {
  const std::vector<ProductTask> tasks = plan_products(groups, threads.count());
  threads.run_near(
      int(tasks.size()),
      [&](int i) { return tasks[i].group.matrix->strip(tasks[i].first_panel * kPanelStrips); },
      [&](int i) { run_product<F>(tasks[i], row_of, emit); });
}

// Copies one panel of outputs into a row that ends `left` channels on.
INLINE void store_panel(float* to, const float* sums, int left) {
  if (left >= kPanel) {
    UNROLL for (int i = 0; i < kPanel; i += kLanes) store(to + i, load(sums + i));
  } else {
    std::copy_n(sums, left, to);
  }
}
