#include "endpoint.h"

#include <limits>

namespace isobatch::transport {
namespace {

constexpr double kForever = std::numeric_limits<double>::infinity();

void check(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace

Endpoint::Endpoint(int rank, int ranks, Window window, Settings settings)
    : rank_(rank), window_(window), settings_(settings), peers_(std::clamp(ranks, 0, kMostRanks)) {
  check(rank >= 0 && rank < ranks && ranks <= kMostRanks, "a rank is out of range");
  check(window.open_bytes >= 0 && window.open_bytes <= window.bytes && window.bytes <= kMostWindowBytes,
        "the window's size is out of range");
  check(settings.queues > 0 && settings.slots > 0 && settings.batch > 0 && settings.batch <= kMostChained,
        "a setting is out of range");
  for (int i = 0; i < settings.queues; i++) queues_.push_back(std::make_unique<Queue>(settings.slots));
  try {
    for (int i = 0; i < settings.queues; i++) queues_[i]->proxy = std::thread([this, i] { serve(i); });
  } catch (...) {
    stop();
    throw;
  }
}

Endpoint::~Endpoint() { stop(); }

void Endpoint::stop() {
  stopping_ = true;
  for (Peer& peer : peers_) {
    for (auto& link : peer.links) link->cut();
  }
  for (auto& queue : queues_) {
    queue->doorbell.notify();
    if (queue->proxy.joinable()) queue->proxy.join();
  }
}

void Endpoint::attach(int number, Window theirs, const std::vector<int>& outgoing,
                      const std::vector<int>& incoming) {
  check(number >= 0 && number < ranks() && number != rank_ && peers_[number].links.empty(), "no such peer");
  check(outgoing.size() == queues_.size() && incoming.size() == queues_.size(),
        "each queue needs two sockets");
  check(!theirs.header || theirs.open_bytes <= theirs.bytes, "the peer's window is smaller than it says");
  Peer& peer = peers_[number];
  const auto ended = [&peer, header = window_.header](const char* fault) {
    if (fault) peer.fault = fault;
    peer.ended_links++;
    header->raised.notify();
  };
  for (size_t i = 0; i < queues_.size(); i++) {
    peer.links.push_back(std::make_unique<Link>(rank_, number, window_, theirs, outgoing[i], incoming[i],
                                                settings_.seconds, ended));
  }
}

Descriptor Endpoint::describe(int peer, int64_t source, int64_t target, int64_t bytes, int signal) const {
  const Window& theirs = peer_at(peer).links[0]->theirs();
  check(signal >= -1 && signal < kSignals, "no such signal");
  check(std::min({source, target, bytes}) >= 0 && std::max(source, target) <= kMostWindowBytes &&
            bytes <= UINT32_MAX && source % kWordBytes == 0 && target % kWordBytes == 0,
        "a put is out of bounds");
  const Descriptor put = {uint32_t(source / kWordBytes),
                          uint32_t(target / kWordBytes),
                          uint32_t(bytes),
                          uint16_t(peer),
                          uint8_t(signal + 1),
                          0};
  check(window_.holds(put.source, put.bytes) && theirs.admits(put), "a put is out of bounds");
  return put;
}

void Endpoint::post(int number, const Descriptor* puts, int count, Path path) {
  Queue& queue = queue_at(number);
  if (path == Path::direct) {
    await_served(queue, queue.ring.pushed());  // Or it would overtake what the proxy still has.
    return send(number, puts, count);
  }
  await_served(queue, 0);
  for (int i = 0; i < count; i++) {
    for (uint64_t served = queue.served; !queue.ring.push(puts[i]); served = queue.served) {
      await_served(queue, served + 1);
    }
    if ((i + 1) % settings_.batch == 0 || i + 1 == count) queue.doorbell.notify();
  }
}

void Endpoint::flush(int number) {
  Queue& queue = queue_at(number);
  await_served(queue, queue.ring.pushed());
  for (Peer& peer : peers_) {
    if (!peer.links.empty()) peer.links[number]->fence();
  }
}

bool Endpoint::wait(int number, int signal, uint64_t count, double seconds) {
  const Peer& peer = peer_at(number);
  check(signal >= 0 && signal < kSignals, "no such signal");
  const auto raised = [&] {
    return window_.header->counters[number][signal].load(std::memory_order_acquire) >= count;
  };
  // Another queue may still bring the signal after one has closed.
  const auto lost = [&] { return peer.fault || peer.ended_links == settings_.queues; };
  if (!window_.header->raised.wait([&] { return raised() || lost(); }, seconds)) {
    for (auto& queue : queues_) await_served(*queue, 0);  // The peer may be waiting for a put that failed.
    return false;
  }
  if (raised() && !peer.fault) return true;
  throw PeerError(number, peer.fault ? peer.fault.load() : "closed its connection");
}

Endpoint::Queue& Endpoint::queue_at(int queue) const {
  check(queue >= 0 && queue < settings_.queues, "no such queue");
  return *queues_[queue];
}

const Endpoint::Peer& Endpoint::peer_at(int peer) const {
  check(peer >= 0 && peer < ranks() && peers_[peer].links.size() == queues_.size(), "no such peer");
  return peers_[peer];
}

// Neighbours with one peer make a chain.
void Endpoint::send(int queue, const Descriptor* puts, int count) {
  for (int first = 0, end = 0; first < count; first = end) {
    Link& link = *peer_at(puts[first].peer).links[queue];
    for (; end < std::min(count, first + settings_.batch) && puts[end].peer == puts[first].peer; end++) {
      check(window_.holds(puts[end].source, puts[end].bytes) && link.theirs().admits(puts[end]),
            "a put is out of bounds");
    }
    link.send(puts + first, end - first);
  }
}

// It needs no deadline, since each of the proxy's sends has one.
void Endpoint::await_served(Queue& queue, uint64_t count) {
  if (queue.served < count) {
    queue.doorbell.notify();
    queue.progress.wait([&] { return queue.served >= count || queue.failed || stopping_; }, kForever);
  }
  if (queue.failed) std::rethrow_exception(queue.failure);
  if (stopping_) throw PeerError(rank_, "has closed its connections");
}

void Endpoint::serve(int number) {
  Queue& queue = *queues_[number];
  Descriptor puts[kMostChained] = {};
  while (!stopping_ && !queue.failed) {
    queue.doorbell.wait([&] { return queue.ring.ready() || stopping_; }, kForever);
    const int count = queue.ring.pop(puts, settings_.batch);
    try {
      send(number, puts, count);
      queue.served += count;
    } catch (...) {
      queue.failure = std::current_exception();
      queue.failed = true;
    }
    queue.progress.notify();
  }
}

}  // namespace isobatch::transport
