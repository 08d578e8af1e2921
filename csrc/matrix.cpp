// Packing and unpacking. A weight is widened exactly, then quantised, or rounded once if it is to be
// bf16.
#include "matrix.h"

#include <cstring>
#include <numeric>
#include <vector>

#include "scalar.h"

namespace isobatch {
namespace {

float widen_f16(uint16_t half) {
  const uint32_t sign = uint32_t(half & 0x8000) << 16, magnitude = half & 0x7fff;
  if (magnitude >= 0x7c00) return from_bits(sign | 0x7f800000 | magnitude << 13);
  return from_bits(sign | to_bits(from_bits(magnitude << 13) * 0x1p112f));
}

// As round_bf16 in ops/formats.h, on the bits of one number.
uint16_t narrow(uint32_t bits) {
  const int32_t magnitude = bits & 0x7fffffff;
  const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const uint32_t kept = magnitude < int32_t(to_bits(kHuge)) ? rounded : 0x7fc0;
  return magnitude < int32_t(to_bits(kTiny)) ? 0 : kept;
}

// The same rule for a number that is bf16 already. Most checkpoints are, and 16-bit lanes load them faster.
uint16_t limit(uint16_t half) {
  const int16_t magnitude = half & 0x7fff;
  const uint16_t kept = magnitude < int16_t(to_bits(kHuge) >> 16) ? half : 0x7fc0;
  return magnitude < int16_t(to_bits(kTiny) >> 16) ? 0 : kept;
}

template <class In, class Out, class Convert>
void convert(const void* source, int64_t row, int count, Out* out, Convert one) {
  const In* in = static_cast<const In*>(source) + row * count;
  for (int i = 0; i < count; i++) out[i] = one(in[i]);
}

void convert_row(const void* source, Source type, int64_t row, int count, uint32_t* out) {
  if (type == Source::f32) convert<uint32_t>(source, row, count, out, [](uint32_t x) { return x; });
  if (type == Source::bf16) convert<uint16_t>(source, row, count, out, [](uint32_t x) { return x << 16; });
  if (type == Source::f16) {
    convert<uint16_t>(source, row, count, out, [](uint16_t x) { return to_bits(widen_f16(x)); });
  }
}

void convert_row(const void* source, Source type, int64_t row, int count, uint16_t* out) {
  if (type == Source::f32) convert<uint32_t>(source, row, count, out, [](uint32_t x) { return narrow(x); });
  if (type == Source::bf16) convert<uint16_t>(source, row, count, out, [](uint16_t x) { return limit(x); });
  if (type == Source::f16) {
    convert<uint16_t>(source, row, count, out, [](uint16_t x) { return narrow(to_bits(widen_f16(x))); });
  }
}

// convert(row, out) gives a source row in its stored form.
template <class Stored, class Convert>
void pack_as(const Matrix& matrix, int first, int rows, Part part, const Convert& convert) {
  constexpr int kDepth = 4 / sizeof(Stored);
  const int steps = matrix.steps();
  const int64_t stride =
      int64_t(steps + kStrip) * kDepth;  // staggered, so that rows use different cache sets
  std::vector<Stored> converted(stride * kStrip);
  for (int begin = first, count; begin < first + rows; begin += count) {
    count = std::min(first + rows - begin, kStrip - begin % kStrip);
    for (int r = 0; r < count; r++) convert(begin - first + r, &converted[r * stride]);
    Line* strip = matrix.strip(packed_row(begin, part) / kStrip);
    const auto transpose = [&](auto height) {
      for (int step = 0; step < steps; step++) {
        uint32_t* words = strip[step].words + begin % kStrip;
        for (int r = 0; r < height; r++) std::memcpy(words + r, &converted[r * stride + step * kDepth], 4);
      }
    };
    count == kStrip ? transpose(std::integral_constant<int, kStrip>()) : transpose(count);
  }
}

uint32_t weight_bits(Format format, const Line* strip, int lane, int k) {
  switch (format) {
    case Format::f32:
      return strip[k].words[lane];
    case Format::bf16:
      return strip[k / 2].words[lane] >> (k % 2 * 16) << 16;
    case Format::int8:  // python/ refuses it as an embedding
      break;
  }
  __builtin_trap();
}

}  // namespace

void pack(const Matrix& matrix, const void* source, Source type, int first, int rows, Part part,
          Quantise quantise) {
  FloatMode mode;
  const auto convert = [&](int row, auto* out) { convert_row(source, type, row, matrix.inputs, out); };
  switch (matrix.format) {
    case Format::f32:
      return pack_as<uint32_t>(matrix, first, rows, part, convert);
    case Format::bf16:
      return pack_as<uint16_t>(matrix, first, rows, part, convert);
    case Format::int8:
      break;
  }
  std::vector<uint32_t> wide(matrix.inputs);
  pack_as<int8_t>(matrix, first, rows, part, [&](int row, int8_t* out) {
    convert(row, wide.data());
    const int64_t channel = packed_row(first + row, part);
    // Mixing both sides of a product multiplies it by the size of a block.
    matrix.scales()[channel] =
        quantise(reinterpret_cast<float*>(wide.data()), matrix.inputs, out) / float(mix_block(matrix.inputs));
    matrix.totals()[channel] = std::accumulate(out, out + 4 * matrix.steps(), 0);
  });
}

void unpack(Threads& threads, const Matrix& matrix, const int32_t* indices, int rows, float scale,
            float* out) {
  threads.for_rows(rows, matrix.inputs * 4, [&](int64_t row) {
    const Line* strip = matrix.strip(indices[row] / kStrip);
    const int lane = indices[row] % kStrip;
    for (int k = 0; k < matrix.inputs; k++) {
      out[row * matrix.inputs + k] = from_bits(weight_bits(matrix.format, strip, lane, k)) * scale;
    }
  });
}

}  // namespace isobatch
