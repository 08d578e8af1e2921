// A rank's registered memory: its signal counters, the part that peers may write, and a part that they may
// not.
#pragma once

#include <stdexcept>
#include <string>

#include "event.h"
#include "ring.h"

namespace isobatch::transport {

constexpr int kMostRanks = 256, kSignals = 8;
constexpr int64_t kMostWindowBytes = int64_t(UINT32_MAX) * kWordBytes;

// A peer is gone, silent or out of order.
struct PeerError : std::runtime_error {
  PeerError(int peer, const std::string& what)
      : std::runtime_error("Rank " + std::to_string(peer) + " " + what + ".") {}
};

// Counters only grow, so a signal of one round can never be taken for the next one's.
struct alignas(4096) Header {
  Event raised;
  std::atomic<uint64_t> counters[kMostRanks][kSignals];
  std::atomic<uint64_t> bytes_received;
};

struct Window {
  Header* header = nullptr;  // null for a peer's window that is not mapped here
  int64_t bytes = 0, open_bytes = 0;

  uint8_t* at(uint32_t word) const {
    return reinterpret_cast<uint8_t*>(header + 1) + int64_t(word) * kWordBytes;
  }
  bool holds(uint32_t word, uint32_t size) const { return int64_t(word) * kWordBytes + size <= bytes; }
  bool admits(const Descriptor& put) const {
    return int64_t(put.target) * kWordBytes + put.bytes <= open_bytes && put.signal <= kSignals;
  }

  // After the put's bytes are in place. Whoever sees the counter sees them too.
  void land(const Descriptor& put, int from) const {
    header->bytes_received.fetch_add(put.bytes, std::memory_order_relaxed);
    if (!put.signal) return;
    header->counters[from][put.signal - 1].fetch_add(1, std::memory_order_release);
    header->raised.notify();
  }
};

}  // namespace isobatch::transport
