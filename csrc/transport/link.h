// One queue's way to one peer, and from it. The sockets come connected and authenticated.
//
// On TCP a frame is a descriptor, in the little-endian layout of ring.h, and then its bytes. Frames go one
// way on each socket. The other way carries one byte for each fence, so no reader ever waits to write.
#pragma once

#include <functional>
#include <mutex>
#include <thread>

#include "window.h"

namespace isobatch::transport {

constexpr int kMostChained = 64;

class Link {
 public:
  // Told once, when nothing more will come. `fault` is null if the peer has merely gone.
  using Ended = std::function<void(const char* fault)>;

  // It takes over both sockets. If `theirs` is mapped, they serve only to notice the peer's end.
  Link(int rank, int peer, Window ours, Window theirs, int outgoing, int incoming, double seconds, Ended);
  ~Link();

  const Window& theirs() const { return theirs_; }

  // Up to kMostChained checked puts, in one system call if they fit. Any thread may call it.
  void send(const Descriptor* puts, int count);
  // Returns once the peer holds all that was sent.
  void fence();
  // Makes every call fail, those in progress too.
  void cut();

 private:
  void write(const Descriptor* puts, int count);
  void await(short events, const char* failure) const;
  const char* receive();

  const int rank_, peer_, outgoing_, incoming_;
  const Window ours_, theirs_;
  const double seconds_;
  std::mutex writing_;
  bool unfenced_ = false;
  std::thread receiver_;
};

}  // namespace isobatch::transport
