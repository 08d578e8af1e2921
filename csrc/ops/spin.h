// The arithmetic ceiling: a product's instruction on independent chains, with no memory traffic.
// No result depends on it.

template <class F>
double spin_as(Threads& threads, int64_t rounds) {
  threads.run(threads.count(), [&](int) {
    Reg sums[kAccumulators] = {}, factor = {};
    for (int64_t round = 0; round < rounds; round++) {
      UNROLL for (int i = 0; i < kAccumulators; i++) {
        hide(factor);
        sums[i] = F::add(factor, factor, sums[i]);
        hide(sums[i]);
      }
    }
    UNROLL for (int i = 0; i < kAccumulators; i++) hide(sums[i]);
  });
  return 2.0 * kLanes * F::kDepth / F::kPasses * kAccumulators * rounds * threads.count();
}

#ifdef MULTIPLIES_LEVELS
template <>
double spin_as<Int4>(Threads& threads, int64_t rounds) {
  threads.run(threads.count(), [&](int) {
    Reg sums[kAccumulators] = {}, factor = {};
    for (int64_t round = 0; round < rounds; round++) {
      UNROLL for (int i = 0; i < kAccumulators; i++) {
        Shorts partial = {};
        UNROLL for (int step = 0; step < int4::kGroupSteps; step++) hide(factor),
            partial += Shorts(byte_pair_products(factor, factor));
        sums[i] = add_short_products(Reg(partial), factor, sums[i]);
        hide(sums[i]);
      }
    }
  });
  return 2.0 * kLanes * int4::kGroupInputs * kAccumulators * rounds * threads.count();
}
#endif

double spin(Threads& threads, Format format, int64_t rounds) {
#ifdef HAS_MATRIX_UNIT
  if (traits_of(format).quantised) {
    threads.run(threads.count(), [&](int) {
      const MatrixUnit unit(MatrixUnit::kMostHeight);
      for (int64_t round = 0; round < rounds; round++) unit.spin();
    });
    return double(MatrixUnit::kOperations) * rounds * threads.count();
  }
#endif
  return with_format(format, [&](auto f) { return spin_as<decltype(f)>(threads, rounds); });
}
