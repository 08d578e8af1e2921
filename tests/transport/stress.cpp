// Drives the ring and the endpoint hard, for ThreadSanitizer. It prints how many messages arrived whole.
#include <sys/mman.h>
#include <sys/socket.h>

#include <cstdio>
#include <random>

#include "transport/courier.h"

using namespace isobatch::transport;

constexpr int kSlots = 8, kCells = 32, kCellWords = 128;
constexpr int64_t kWindowBytes = kCells * kCellWords * kWordBytes;

void dawdle(std::minstd_rand& random) {
  if (random() % 2048 == 0) usleep(random() % 500);
}

uint32_t checksum(const uint32_t* words, int count) {
  uint32_t sum = 1;
  for (int i = 0; i < count; i++) sum = sum * 31 + words[i];
  return sum;
}

// A message is its number, its length in words, noise, and a checksum of all that.
int compose(uint32_t* cell, uint32_t number, std::minstd_rand& random) {
  const int words = 3 + random() % (kCellWords - 2);
  cell[0] = number, cell[1] = words;
  for (int i = 2; i < words - 1; i++) cell[i] = random();
  cell[words - 1] = checksum(cell, words - 1);
  return words * kWordBytes;
}

bool whole(const uint32_t* cell, uint32_t number) {
  return cell[0] == number && cell[1] - 3 <= kCellWords - 3 &&
         cell[cell[1] - 1] == checksum(cell, cell[1] - 1);
}

// Three producers, and nothing but the ring to order them.
template <class Ring>
int ring_alone(int messages) {
  Ring ring(kSlots);
  std::vector<std::thread> producers;
  for (uint16_t producer = 0; producer < 3; producer++) {
    producers.emplace_back([&, producer] {
      std::minstd_rand random(producer + 1);
      for (uint32_t i = 0; i < uint32_t(messages + 2 - producer) / 3; i++, dawdle(random)) {
        const uint32_t noise = random();
        while (!ring.push({i, noise, i ^ noise, producer, 0, 0})) std::this_thread::yield();
      }
    });
  }
  std::minstd_rand random(9);
  uint32_t next[3] = {};
  int good = 0;
  for (int seen = 0; seen < messages; dawdle(random)) {
    Descriptor got[kSlots];
    const int count = ring.pop(got, 1 + random() % kSlots);
    for (const Descriptor* one = got; one < got + count; one++)
      good += one->source == next[one->peer % 3]++ && one->bytes == (one->source ^ one->target);
    if (!count) std::this_thread::yield();
    seen += count;
  }
  for (std::thread& producer : producers) producer.join();
  return good;
}

struct Pair {
  explicit Pair(bool mapped) {
    for (int rank = 0; rank < 2; rank++) {
      void* memory = mmap(nullptr, sizeof(Header) + kWindowBytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      windows[rank] = {static_cast<Header*>(memory), kWindowBytes, kWindowBytes};
      ends[rank] = std::make_unique<Endpoint>(rank, 2, windows[rank], Settings{1, 4, kSlots, 60});
    }
    int lines[2][2];
    for (auto& line : lines) socketpair(AF_UNIX, SOCK_STREAM, 0, line);
    for (int rank = 0; rank < 2; rank++) {
      Window theirs = windows[1 - rank];
      if (!mapped) theirs.header = nullptr;
      ends[rank]->attach(1 - rank, theirs, {lines[rank][rank]}, {lines[1 - rank][rank]});
    }
  }

  uint32_t* cell(int rank, int number) const {
    return reinterpret_cast<uint32_t*>(windows[rank].at(number % kCells * kCellWords));
  }
  Descriptor put(int number, int bytes, int signal) const {
    const int64_t offset = number % kCells * kCellWords * kWordBytes;
    return ends[0]->describe(1, offset, offset, bytes, signal);
  }
  void acknowledge() const {
    const Descriptor signal = ends[1]->describe(0, 0, 0, 0, 0);
    ends[1]->post(0, &signal, 1, Path::direct);
  }

  Window windows[2];
  std::unique_ptr<Endpoint> ends[2];
};

// More messages are in flight than the ring holds, and now and then one takes the direct path.
int puts_in_order(bool mapped, int messages) {
  const Pair pair(mapped);
  std::thread sender([&] {
    std::minstd_rand random(1);
    for (int i = 0; i < messages; i++, dawdle(random)) {
      pair.ends[0]->wait(1, 0, i < kCells ? 0 : (i - kCells) / 16 + 1, 60);
      const Descriptor put = pair.put(i, compose(pair.cell(0, i), i, random), 0);
      pair.ends[0]->post(0, &put, 1, random() % 64 ? Path::proxy : Path::direct);
    }
    pair.ends[0]->flush(0);
  });
  std::minstd_rand random(2);
  int good = 0;
  for (int i = 0; i < messages; i++, dawdle(random)) {
    good += pair.ends[1]->wait(0, 0, i + 1, 60) && whole(pair.cell(1, i), i);
    if (i % 16 == 15) pair.acknowledge();
  }
  sender.join();
  return good;
}

// Two threads store the bands of each round, while the courier ships them in segments of every size.
int bands(bool mapped, int messages) {
  const Pair pair(mapped);
  std::vector<Descriptor> cells;
  for (int i = 0; i < kCells; i++) cells.push_back(pair.put(i, kCellWords * kWordBytes, -1));
  int good = 0;
  for (int round = 0; round < messages / kCells; round++) {
    Courier courier(*pair.ends[0], 0, 0, cells, round % 2 ? Path::direct : Path::proxy, 1 + round % 5);
    const auto compute = [&](int first) {
      std::minstd_rand random(2 * round + first + 1);
      for (int band = first; band < kCells; band += 2, dawdle(random)) {
        compose(pair.cell(0, band), round * kCells + band, random);
        courier.ready(band);
      }
    };
    std::thread even(compute, 0), odd(compute, 1);
    pair.ends[1]->wait(0, 0, round + 1, 60);
    for (int band = 0; band < kCells; band++) good += whole(pair.cell(1, band), round * kCells + band);
    even.join(), odd.join();
    courier.finish();
  }
  return good;
}

int main(int, char** arguments) {
  const std::string what = arguments[1];
  const int messages = std::stoi(arguments[2]);
  const bool mapped = what.find("mapped") != what.npos;
  std::printf("%d", what == "ring"              ? ring_alone<Ring<>>(messages)
                    : what == "relaxed publish" ? ring_alone<Ring<__ATOMIC_RELAXED>>(messages)
                    : what == "relaxed retire"
                        ? ring_alone<Ring<__ATOMIC_RELEASE, __ATOMIC_RELAXED>>(messages)
                    : what.find("bands") == 0 ? bands(mapped, messages)
                                              : puts_in_order(mapped, messages));
}
