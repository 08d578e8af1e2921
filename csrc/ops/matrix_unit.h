// Intel's matrix unit, over the variant's tile instructions: two bands of rows against two strips.
// Tiles 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the weights.
//
// Order of summation: integer sums are exact, and bf16's order is the one that blocked_tile.h follows.

#ifdef HAS_MATRIX_UNIT
template <class F>
constexpr bool kOnUnit = kQuantised<F> || std::is_same_v<F, BlockedBf16>;

struct MatrixUnit {
  static constexpr int kMostHeight = 16, kSteps = 16;

  int height = 0;

  explicit MatrixUnit(int height) { resize(height); }
  MatrixUnit(const MatrixUnit&) = delete;
  // Tiles in use would add 8 KB to every switch of threads.
  ~MatrixUnit() { release_tiles(); }

  INLINE void resize(int rows) {
    if (std::exchange(height, rows) == rows) return;
    alignas(64) uint8_t shapes[64] = {1};
    for (int tile = 0; tile < 8; tile++)
      shapes[16 + 2 * tile] = sizeof(Line), shapes[48 + tile] = tile < 6 ? height : kSteps;
    configure_tiles(shapes);
  }

  // AddressSanitizer does not see into assembly, so it is shown both ends of a tile.
  static INLINE void touch(const void* first, int64_t stride, int rows) {
#ifdef __SANITIZE_ADDRESS__
    const volatile char* bytes = static_cast<const char*>(first);
    (void)bytes[0], (void)bytes[(rows - 1) * stride + sizeof(Line) - 1];
#endif
  }

  template <class F, int kSums, int kRows, int kWeights>
  static INLINE void multiply() {
    kQuantised<F> ? add_byte_tiles<kSums, kRows, kWeights>() : add_bf16_tiles<kSums, kRows, kWeights>();
  }

  INLINE void clear() const { zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>(); }

  // Takes kSteps steps. The weights' loads are marked as streaming, so that the rows stay in L1.
  template <class F>
  INLINE void add(const void* upper, const void* lower, int64_t stride, const Line* left,
                  const Line* right) const {
    touch(upper, stride, height), touch(lower, stride, height);
    touch(left, sizeof(Line), kSteps), touch(right, sizeof(Line), kSteps);
    load_tile<4>(upper, stride), stream_tile<6>(left, sizeof(Line)), multiply<F, 0, 4, 6>();
    stream_tile<7>(right, sizeof(Line)), multiply<F, 1, 4, 7>();
    load_tile<5>(lower, stride), multiply<F, 2, 5, 6>(), multiply<F, 3, 5, 7>();
  }

  INLINE void store(float* upper, float* lower, int64_t stride) const {
    touch(upper + kStrip, stride, height), touch(lower + kStrip, stride, height);
    store_tile<0>(upper, stride), store_tile<1>(upper + kStrip, stride);
    store_tile<2>(lower, stride), store_tile<3>(lower + kStrip, stride);
  }

  // Adds the products of whatever the tiles hold.
  template <class F>
  INLINE void spin() const {
    multiply<F, 0, 4, 6>(), multiply<F, 1, 4, 7>(), multiply<F, 2, 5, 6>(), multiply<F, 3, 5, 7>();
  }
};
#else
template <class F>
constexpr bool kOnUnit = false;
#endif
