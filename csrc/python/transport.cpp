#include "transport.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

namespace isobatch {
namespace {

using namespace transport;
using Memory = Array<uint8_t, 1>;
// Rows of peer, source, target, bytes and signal.
using Puts = Array<const int64_t, 2>;

Window window_of(const std::optional<Memory>& memory, int64_t open_bytes) {
  if (!memory) return {nullptr, open_bytes, open_bytes};
  require(
      memory->size() >= sizeof(Header) && reinterpret_cast<uintptr_t>(memory->data()) % alignof(Header) == 0,
      "a window needs room for its header, at the start of a page");
  return {reinterpret_cast<Header*>(memory->data()), int64_t(memory->size() - sizeof(Header)), open_bytes};
}

struct Mappings {
  std::vector<Memory> windows;
};

// The base that is named first is destroyed last, so the memory outlives the threads.
struct OwnedEndpoint : Mappings, Endpoint {
  OwnedEndpoint(int rank, int ranks, Memory memory, int64_t open_bytes, int queues, int batch, int slots,
                double seconds)
      : Mappings{{memory}},
        Endpoint(rank, ranks, window_of(memory, open_bytes), {queues, batch, slots, seconds}) {}

  void attach(int peer, std::optional<Memory> memory, int64_t open_bytes, const std::vector<int>& outgoing,
              const std::vector<int>& incoming) {
    if (memory) windows.push_back(*memory);
    Endpoint::attach(peer, window_of(memory, open_bytes), outgoing, incoming);
  }

  std::vector<Descriptor> described(const Puts& puts) const {
    require(puts.shape(1) == 5, "a put is a peer, a source, a target, a size and a signal");
    const auto narrow = [](int64_t number) { return int(std::clamp<int64_t>(number, -2, INT_MAX)); };
    std::vector<Descriptor> all;
    for (size_t i = 0; i < puts.shape(0); i++)
      all.push_back(describe(narrow(puts(i, 0)), puts(i, 1), puts(i, 2), puts(i, 3), narrow(puts(i, 4))));
    return all;
  }

  void post(int queue, Puts puts, Path path) {
    const std::vector<Descriptor> all = described(puts);
    without_gil([&] { Endpoint::post(queue, all.data(), int(all.size()), path); });
  }

  // Serves what a GPU has posted to a ring in pinned memory, and gives the count. The word after the ring's
  // slots tells the GPU how far that has come.
  int drain(int queue, Array<uint32_t, 1> ring, uint32_t slots) {
    require(slots && ring.size() > 4 * size_t(slots), "a ring needs its slots and a word more");
    nb::gil_scoped_release released;
    uint32_t *served = ring.data() + 4 * size_t(slots), at = *served;
    std::vector<Descriptor> puts;
    for (; puts.size() < slots; at++) {
      const uint32_t* words = ring.data() + 4 * size_t(at % slots);
      const uint32_t last = __atomic_load_n(words + 3, __ATOMIC_ACQUIRE);
      if (last >> 24 != uint8_t(at / slots + 1)) break;
      puts.push_back(describe(last & 0xffff, int64_t(words[0]) * kWordBytes, int64_t(words[1]) * kWordBytes,
                              words[2], int(last >> 16 & 0xff) - 1));
    }
    if (puts.empty()) return 0;
    Endpoint::post(queue, puts.data(), int(puts.size()), Path::direct);
    __atomic_store_n(served, at, __ATOMIC_RELEASE);
    return int(puts.size());
  }

  // Seconds until each put is issued, and until it is complete. Python's own overhead would hide the first.
  Result<double> time_puts(int queue, Puts puts, Path path) {
    const std::vector<Descriptor> all = described(puts);
    auto times = result<double>(all.size(), 2);
    without_gil([&] {
      for (size_t i = 0; i < all.size(); i++) {
        const double start = now();
        Endpoint::post(queue, &all[i], 1, path);
        times.data()[2 * i] = now() - start;
        flush(queue);
        times.data()[2 * i + 1] = now() - start;
      }
    });
    return times;
  }
};

void make_courier(Courier* self, OwnedEndpoint& endpoint, int queue, int signal, Puts bands, Path path,
                  int segment) {
  std::vector<Descriptor> all = endpoint.described(bands);
  without_gil([&] { new (self) Courier(endpoint, queue, signal, std::move(all), path, segment); });
}

}  // namespace

void bind_transport(nb::module_& module) {
  const auto released = nb::call_guard<nb::gil_scoped_release>();
  module.attr("HEADER_BYTES") = sizeof(Header);
  module.attr("MOST_WINDOW_BYTES") = kMostWindowBytes;
  nb::exception<PeerError>(module, "PeerError");
  nb::enum_<Path>(module, "Path").value("proxy", Path::proxy).value("direct", Path::direct);
  nb::class_<OwnedEndpoint>(module, "Endpoint")
      .def(nb::init<int, int, Memory, int64_t, int, int, int, double>())
      .def("attach", &OwnedEndpoint::attach, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("post", &OwnedEndpoint::post)
      .def("drain", &OwnedEndpoint::drain)
      .def("time_puts", &OwnedEndpoint::time_puts)
      .def("flush", &Endpoint::flush, released)
      .def("wait", &Endpoint::wait, released)
      .def("close", &Endpoint::stop, released)
      .def_prop_ro("bytes_received", &Endpoint::bytes_received);
  nb::class_<Courier>(module, "Courier")
      .def("__init__", make_courier, nb::keep_alive<1, 2>())
      .def(
          "ready",
          [](Courier& courier, int band) {
            require(band >= 0 && band < courier.bands(), "a band is out of range");
            courier.ready(band);
          },
          released)
      .def("finish", &Courier::finish, released)
      .def_prop_ro("ready_times", &Courier::ready_times);
}

}  // namespace isobatch
