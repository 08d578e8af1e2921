// The primitives of isa/avx512.h and avx512bf16.cpp in plain C++.

constexpr int kLanes = 16, kAccumulators = 24;
using Reg = float __attribute__((vector_size(64)));

inline Reg splat(float x) {
  return Lanes<uint32_t>::of([&](int) { return to_bits(x); });
}
inline Reg fma(Reg a, Reg b, Reg c) {
  return Lanes<float>::of([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}
inline Reg add_exact_product(Reg a, Reg b, Reg c) { return fma(a, b, c); }
inline Reg add_short_products(Lanes<int16_t> a, Lanes<int16_t> b, Lanes<uint32_t> c) {
  return Lanes<uint32_t>::of([&](int i) { return c[i] + a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1]; });
}
inline Reg byte_table(const int8_t* table) {
  return Lanes<int8_t>::of([&](int i) { return table[i % 16]; });
}
inline Reg look_up(Lanes<int8_t> table, Lanes<int8_t> indices) {
  return Lanes<int8_t>::of([&](int i) { return indices[i] < 0 ? 0 : table[i / 16 * 16 + indices[i] % 16]; });
}

#define HAS_BYTE_PAIRS
inline Reg byte_pair_products(Lanes<uint8_t> a, Lanes<int8_t> b) {
  return Lanes<int16_t>::of(
      [&](int i) { return std::clamp(a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1], -32768, 32767); });
}

constexpr int kQuadOffset = 128;
inline Reg add_quad_products(Lanes<uint8_t> a, Lanes<int8_t> b, Lanes<uint32_t> c) {
  return Lanes<uint32_t>::of([&](int i) {
    for (int k = 4 * i; k < 4 * i + 4; k++) c.lanes[i] += a[k] * b[k];
    return c[i];
  });
}

inline Reg add_pair_products(Lanes<uint16_t> a, Lanes<uint16_t> b, Reg c) {
  return Lanes<float>::of(
      [&](int i) { return add_bf16(a[2 * i], b[2 * i], add_bf16(a[2 * i + 1], b[2 * i + 1], c[i])); });
}

inline void store_bf16(uint16_t* to, Lanes<uint32_t> x) {
  for (int i = 0; i < kLanes; i++) to[i] = (x[i] + 0x7fff + (x[i] >> 16 & 1)) >> 16;
}
