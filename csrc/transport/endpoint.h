// One-sided writes with signals, after mini-proxy and mini-gda (Baydamirli et al., 2026).
//
// A signal implies all earlier puts of its queue to that peer, and promises nothing of other queues. Each
// queue has its own ring, proxy thread and sockets, so bulk on one never stands before a message on another.
// A put's source must stay as it is until a flush, or until the peer has answered it.
#pragma once

#include <exception>
#include <memory>

#include "link.h"

namespace isobatch::transport {

struct Settings {
  int queues = 2;
  int batch = 16;  // descriptors to a doorbell, and to a system call
  int slots = 1024;
  double seconds = 120;  // for a peer that makes no progress
};

enum class Path { proxy, direct };

class Endpoint {
 public:
  Endpoint(int rank, int ranks, Window, Settings);
  ~Endpoint();

  // Once for each peer, before any put. There is a socket of each kind for each queue.
  void attach(int peer, Window theirs, const std::vector<int>& outgoing, const std::vector<int>& incoming);

  // Offsets are in bytes, and multiples of a word. `signal` is -1 for none. Throws if it is out of bounds.
  Descriptor describe(int peer, int64_t source, int64_t target, int64_t bytes, int signal) const;

  // By the proxy it blocks only while the ring is full. Directly, the caller does the sending.
  void post(int queue, const Descriptor* puts, int count, Path);
  // Returns once the peers hold everything that was posted to the queue.
  void flush(int queue);
  // Whether the peer has raised the signal `count` times in all. Throws if it never can.
  bool wait(int peer, int signal, uint64_t count, double seconds);

  // Peers see this rank go, and later puts fail.
  void stop();

  int ranks() const { return int(peers_.size()); }
  int rank() const { return rank_; }
  uint64_t bytes_received() const { return window_.header->bytes_received; }

 private:
  struct Queue {
    explicit Queue(int slots) : ring(slots) {}

    Ring<> ring;
    Event doorbell, progress;
    std::atomic<uint64_t> served{0};
    std::exception_ptr failure;  // set before `failed`
    std::atomic<bool> failed{false};
    std::thread proxy;
  };

  struct Peer {
    std::atomic<int> ended_links{0};
    std::atomic<const char*> fault{nullptr};
    std::vector<std::unique_ptr<Link>> links;
  };

  Queue& queue_at(int queue) const;
  const Peer& peer_at(int peer) const;
  void send(int queue, const Descriptor* puts, int count);
  void await_served(Queue&, uint64_t count);
  void serve(int queue);

  const int rank_;
  const Window window_;
  const Settings settings_;
  std::vector<Peer> peers_;
  std::vector<std::unique_ptr<Queue>> queues_;
  std::atomic<bool> stopping_{false};
};

}  // namespace isobatch::transport
