// exp and SiLU, lane by lane.
//
// Order of roundings in exp: n = nearest(x log2 e); r = x - n ln 2 in two FMAs; the Taylor series to r^7 by
// Horner's rule in FMAs; one multiplication by 2^n. It gives 0 below -87 and exp(88) above 88, and keeps NaN.

INLINE Reg exp(Reg x) {
  const Reg shifter = splat(0x1.8p23f);  // leaves the nearest integer in the low bits, with no conversion
  const Reg capped = splat(88) < x ? splat(88) : x;
  const Reg shifted = fma(capped, splat(0x1.715476p0f), shifter);
  const Reg n = shifted - shifter;
  const Reg r = fma(n, splat(0x1.05c610p-29f), fma(n, splat(-0x1.62e430p-1f), capped));
  Reg series = splat(1.0f / 5040);
  series = fma(series, r, splat(1.0f / 720));
  series = fma(series, r, splat(1.0f / 120));
  series = fma(series, r, splat(1.0f / 24));
  series = fma(series, r, splat(1.0f / 6));
  series = fma(series, r, splat(0.5f));
  series = fma(series, r, splat(1));
  series = fma(series, r, splat(1));
  const Reg power = Reg((Bits(shifted) << 23) + 0x3f800000);
  return x < -87.0f ? Reg{} : series * power;
}

INLINE Reg silu(Reg x) { return x / (1.0f + exp(-x)); }
