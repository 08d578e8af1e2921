// A lock-free ring of 16-byte descriptors, for any number of producers and one consumer.
//
// A descriptor carries its own validity, as a mark that changes with each lap. The consumer thus reads no
// index of the producers', and a producer publishes with one release store.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace isobatch::transport {

constexpr int kWordBytes = 4;

struct Descriptor {
  uint32_t source, target;  // in words, within this rank's window and the peer's
  uint32_t bytes;
  uint16_t peer;
  uint8_t signal;  // one more than the number of the counter to raise afterwards, or 0
  uint8_t mark;
};
static_assert(sizeof(Descriptor) == 16);

// The two orders are parameters so that a test can show that each is needed.
template <int kPublish = __ATOMIC_RELEASE, int kRetire = __ATOMIC_RELEASE>
class Ring {
 public:
  explicit Ring(int slots) : slots_(slots) {}

  // False if the ring is full.
  bool push(const Descriptor& given) {
    uint64_t at = reserved_.load(std::memory_order_relaxed);
    do {
      if (int64_t(at - __atomic_load_n(&taken_, __ATOMIC_ACQUIRE)) >= int64_t(slots_.size())) return false;
    } while (!reserved_.compare_exchange_weak(at, at + 1, std::memory_order_relaxed));
    Descriptor& slot = slots_[at % slots_.size()];
    copy(given, slot);
    __atomic_store_n(&slot.mark, mark_of(at), kPublish);
    return true;
  }

  // This and `pop` are the consumer's.
  bool ready() const {
    return __atomic_load_n(&slots_[next_ % slots_.size()].mark, __ATOMIC_ACQUIRE) == mark_of(next_);
  }

  int pop(Descriptor* out, int most) {
    int count = 0;
    while (count < most && ready()) copy(slots_[next_++ % slots_.size()], out[count++]);
    if (count) __atomic_store_n(&taken_, next_, kRetire);
    return count;
  }

  uint64_t pushed() const { return reserved_.load(std::memory_order_relaxed); }

 private:
  static void copy(const Descriptor& from, Descriptor& to) {
    to.source = from.source, to.target = from.target, to.bytes = from.bytes;
    to.peer = from.peer, to.signal = from.signal;
  }
  uint8_t mark_of(uint64_t index) const { return uint8_t(index / slots_.size() + 1); }

  std::vector<Descriptor> slots_;
  alignas(64) std::atomic<uint64_t> reserved_{0};
  alignas(64) uint64_t taken_ = 0;
  alignas(64) uint64_t next_ = 0;
};

}  // namespace isobatch::transport
