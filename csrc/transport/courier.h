// Ships bands of output while later ones are still being computed (Cui et al., ICPP 2026).
//
// A courier serves one exchange, so none of its flags can be stale. Every peer gets the signal once: after
// its last band, or at the start if it has none.
#pragma once

#include "endpoint.h"

namespace isobatch::transport {

class Courier {
 public:
  // On the proxy path a thread of its own sends the bands in order, up to `segment` that are ready at a time.
  // On the direct path, whoever computed a band sends it.
  Courier(Endpoint&, int queue, int signal, std::vector<Descriptor> bands, Path, int segment);
  ~Courier();

  int bands() const { return int(bands_.size()); }
  // The band's bytes are stored. Any thread may call it, once for each band.
  void ready(int band);
  // Waits until all have been sent.
  void finish();
  // When each became ready, on the monotonic clock. For after `finish`.
  const std::vector<double>& ready_times() const { return ready_times_; }

 private:
  void ship(int first, int end);
  void raise(int peer);
  void serve(int segment);

  Endpoint& endpoint_;
  const int queue_, signal_;
  const std::vector<Descriptor> bands_;
  std::vector<std::atomic<bool>> flags_;
  std::vector<std::atomic<int>> owed_;  // bands, for each peer
  std::vector<double> ready_times_;
  Event flagged_;
  std::atomic<bool> abandoned_{false};
  std::exception_ptr failure_;
  std::thread sender_;
};

}  // namespace isobatch::transport
