// exp, SiLU and GELU, lane by lane.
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

// x times the normal distribution function. erfc is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7,
// by Horner's rule in FMAs.
INLINE Reg gelu(Reg x) {
  const Reg t = 1.0f / fma(magnitude(x), splat(0.23164189f), splat(1));
  Reg series = splat(0.5307027145f);
  series = fma(series, t, splat(-0.7265760135f));
  series = fma(series, t, splat(0.7107068705f));
  series = fma(series, t, splat(-0.142248368f));
  series = fma(series, t, splat(0.127414796f));
  const Reg tail = series * t * exp(x * x * -0.5f);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}
