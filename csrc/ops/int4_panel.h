// Decoding int4 weights ahead of a tile or a matrix unit. It is exact, and nothing is summed.

// The levels of one step: the earlier or the later of a line's two.
INLINE Reg levels_of(const uint32_t* words, int later) {
  alignas(16) static constexpr uint32_t kNibbles[4] = {0x0f0f0f0f, 0x0f0f0f0f, 0x0f0f0f0f, 0x0f0f0f0f};
  const int8_t *levels = int4::kLevels, *nibbles = reinterpret_cast<const int8_t*>(kNibbles);
  // If GCC knows that these are constants, it keeps them in registers and spills a tile's sums instead.
  asm("" : "+r"(levels), "+r"(nibbles));
  const Bits codes = Bits(load(words));
  return look_up(byte_table(levels), Reg((later ? codes >> 4 : codes) & Bits(byte_table(nibbles))));
}

// Those of both halves of a group, in 16 bits each.
INLINE Reg multipliers_of(const Line* strip, unsigned group, int lane) {
  const Bits codes = Bits(load(strip[int4::multiplier_line(group)].words + lane));
  const Reg bytes =
      look_up(byte_table(int4::kMultipliers), Reg(codes >> group % int4::kBlockGroups * 4 & 0x000f000f));
  return Reg(Shorts(UnsignedShorts(bytes) << 8) >> 8);
}

#ifdef SUMS_IN_16_BITS
// A decoded group is its levels as bytes, and then a line of multipliers.
constexpr int kDecodedLines = int4::kGroupSteps + 1;
#else
// A decoded group is int8.
constexpr int kDecodedLines = int4::kGroupSteps;
#endif

__attribute__((noinline)) void decode_strip(const Line* codes, int steps, Line* __restrict out) {
  for (int group = 0; group < steps / int4::kGroupSteps; group++, out += kDecodedLines) {
    const Line* lines = codes + int4::level_line(group);
    UNROLL for (int lane = 0; lane < kStrip; lane += kLanes) {
      const UnsignedShorts multiplier = UnsignedShorts(multipliers_of(codes, group, lane));
      UNROLL for (int step = 0; step < int4::kGroupSteps; step++) {
        UnsignedShorts bytes = UnsignedShorts(levels_of(lines[step / 2].words + lane, step % 2));
        // Two bytes share a multiplication. With 128 added neither is negative, so nothing carries.
        if (kDecodedLines == int4::kGroupSteps)
          bytes = ((bytes ^ 0x8080) * multiplier + (0x8080 - 0x8080 * multiplier)) ^ 0x8080;
        store(out[step].words + lane, Reg(bytes));
      }
      if (kDecodedLines > int4::kGroupSteps) store(out[kDecodedLines - 1].words + lane, Reg(multiplier));
    }
  }
}

// Room for weights in another form. It lasts until this thread's next call.
INLINE Line* panel_memory(size_t lines) {
  static thread_local std::vector<Line> memory;
  if (memory.size() < lines) memory.resize(lines);
  return memory.data();
}
