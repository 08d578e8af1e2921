// AMX's instructions in plain C++. What would fault on the CPU aborts here.

struct TileRegister {
  int rows = 0, bytes = 0;
  uint8_t data[16][64];
};
thread_local TileRegister tiles[8];

inline TileRegister& configured(int tile) {
  assert(tiles[tile].rows > 0);
  return tiles[tile];
}

inline void configure_tiles(const uint8_t (&shapes)[64]) {
  assert(shapes[0] == 1);
  for (int tile = 0; tile < 8; tile++) {
    tiles[tile] = {shapes[48 + tile], shapes[16 + 2 * tile], {}};
    assert(tiles[tile].rows <= 16 && tiles[tile].bytes <= 64);
  }
}

inline void release_tiles() { std::fill_n(tiles, 8, TileRegister{}); }

template <int kTile>
void zero_tile() {
  std::memset(configured(kTile).data, 0, sizeof tiles[kTile].data);
}

template <int kTile>
void load_tile(const void* from, int64_t stride) {
  TileRegister& tile = configured(kTile);
  for (int r = 0; r < tile.rows; r++)
    std::memcpy(tile.data[r], static_cast<const char*>(from) + r * stride, tile.bytes);
}

template <int kTile>
void stream_tile(const void* from, int64_t stride) {
  load_tile<kTile>(from, stride);
}

template <int kTile>
void store_tile(void* to, int64_t stride) {
  const TileRegister& tile = configured(kTile);
  for (int r = 0; r < tile.rows; r++)
    std::memcpy(static_cast<char*>(to) + r * stride, tile.data[r], tile.bytes);
}

// add(sum, a row's words, a column's words, their count) gives an output's next value.
template <class Add>
void multiply_tiles(TileRegister& sums, const TileRegister& left, const TileRegister& right, const Add& add) {
  assert(sums.rows == left.rows && sums.bytes == right.bytes && left.bytes == 4 * right.rows);
  for (int n = 0; n < sums.bytes / 4; n++) {
    uint8_t column[64];
    for (int k = 0; k < right.rows; k++) std::memcpy(column + 4 * k, right.data[k] + 4 * n, 4);
    for (int m = 0; m < sums.rows; m++) {
      uint32_t& sum = reinterpret_cast<uint32_t*>(sums.data[m])[n];
      sum = add(sum, left.data[m], column, right.rows);
    }
  }
}

template <int kSums, int kLeft, int kRight>
void add_byte_tiles() {
  multiply_tiles(configured(kSums), configured(kLeft), configured(kRight),
                 [](uint32_t sum, const uint8_t* a, const uint8_t* b, int words) {
                   for (int k = 0; k < 4 * words; k++) sum += a[k] * int8_t(b[k]);
                   return sum;
                 });
}

template <int kSums, int kLeft, int kRight>
void add_bf16_tiles() {
  // The control's unit has one chain.
  static const int chains = std::getenv("ONE_CHAIN") ? 1 : 2;
  multiply_tiles(configured(kSums), configured(kLeft), configured(kRight),
                 [](uint32_t sum, const void* a, const void* b, int words) {
                   float chain[2] = {};
                   for (int k = 0; k < 2 * words; k++) {
                     chain[k % chains] = add_bf16(static_cast<const uint16_t*>(a)[k],
                                                  static_cast<const uint16_t*>(b)[k], chain[k % chains]);
                   }
                   return to_bits(flushed(from_bits(sum) + flushed(chain[0] + chain[1])));
                 });
}
