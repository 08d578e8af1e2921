#include "courier.h"

namespace isobatch::transport {

Courier::Courier(Endpoint& endpoint, int queue, int signal, std::vector<Descriptor> bands, Path path,
                 int segment)
    : endpoint_(endpoint),
      queue_(queue),
      signal_(signal),
      bands_(std::move(bands)),
      flags_(bands_.size()),
      owed_(endpoint.ranks()),
      ready_times_(bands_.size()) {
  for (const Descriptor& band : bands_) owed_.at(band.peer)++;
  for (int peer = 0; peer < endpoint.ranks(); peer++) {
    if (peer != endpoint.rank() && owed_[peer] == 0) raise(peer);
  }
  if (path == Path::proxy) sender_ = std::thread([this, segment] { serve(segment); });
}

Courier::~Courier() {
  abandoned_ = true;
  flagged_.notify();
  if (sender_.joinable()) sender_.join();
}

void Courier::ready(int band) {
  ready_times_[band] = now();
  flags_[band].store(true, std::memory_order_release);
  sender_.joinable() ? flagged_.notify() : ship(band, band + 1);
}

void Courier::finish() {
  for (const auto& flag : flags_) {
    if (!flag) throw std::logic_error("a band was never computed");
  }
  if (sender_.joinable()) sender_.join();
  if (failure_) std::rethrow_exception(failure_);
}

void Courier::ship(int first, int end) {
  endpoint_.post(queue_, &bands_[first], end - first, Path::direct);
  for (int band = first; band < end; band++) {
    if (--owed_[bands_[band].peer] == 0) raise(bands_[band].peer);
  }
}

void Courier::raise(int peer) {
  const Descriptor signal = endpoint_.describe(peer, 0, 0, 0, signal_);
  endpoint_.post(queue_, &signal, 1, Path::direct);
}

void Courier::serve(int segment) {
  const auto is_ready = [&](int band) { return flags_[band].load(std::memory_order_acquire); };
  try {
    for (int first = 0; first < bands() && !abandoned_;) {
      flagged_.wait([&] { return is_ready(first) || abandoned_; }, kSliceSeconds);
      int end = first;
      while (end < bands() && end - first < std::max(segment, 1) && is_ready(end)) end++;
      ship(first, end);
      first = end;
    }
  } catch (...) {
    failure_ = std::current_exception();
  }
}

}  // namespace isobatch::transport
