// The arithmetic ceiling: a product's instruction on independent chains, with no memory traffic.
// No result depends on it.

template <class F>
double spin_as(Threads& threads, int64_t rounds) {
  threads.run(threads.count(), [&](int) {
    volatile float opaque = 1;  // keeps the compiler from merging the chains or dropping them
    Reg sums[kAccumulators];
    UNROLL for (int i = 0; i < kAccumulators; i++) sums[i] = splat(opaque);
    const Reg factor = splat(opaque - 1);
    for (int64_t round = 0; round < rounds; round++) {
      UNROLL for (int i = 0; i < kAccumulators; i++) sums[i] = F::add(factor, sums[i], sums[i]);
    }
    UNROLL for (int i = 0; i < kAccumulators; i++) opaque = sum_lanes(sums[i]);
  });
  return 2.0 * kLanes * F::kDepth / F::kPasses * kAccumulators * rounds * threads.count();
}

double spin(Threads& threads, Format format, int64_t rounds) {
  return format == Format::bf16 ? spin_as<Bf16>(threads, rounds) : spin_as<F32>(threads, rounds);
}
