// A pool whose threads pull numbered tasks from a counter, of which each NUMA node has its own.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "numa.h"

namespace isobatch {

// Round to nearest with IEEE underflow while it lives, whatever another library set on this thread.
class FloatMode {
 public:
  FloatMode();
  ~FloatMode();

 private:
  uint64_t saved_;
};

// What a pool of `threads` would have done. The tasks are cut for so many, but run one by one and timed.
struct Trace {
  int threads;
  int64_t calls = 0;
  double work = 0;     // seconds in all tasks
  double longest = 0;  // in the longest task of each call
  double span = 0;     // until each call's last task ends, if each goes to the thread that is free first
};

class Threads {
 public:
  // The threads are shared evenly among the `nodes`, if there are several, and stay on theirs.
  explicit Threads(int count, std::vector<NumaNode> nodes = {});
  ~Threads();

  int count() const { return trace ? trace->threads : int(workers_.size()) + 1; }

  std::optional<Trace> trace;

  // Spreads the range over the nodes, as numa.h describes. Says whether all of it could be moved.
  bool place(const void* memory, size_t bytes);

  // Calls task(i) for each i below `tasks`. The caller works too, and waits for tasks rather than for
  // threads, so a worker that has lost its core delays nobody unless it holds a task.
  template <class Task>
  void run(int tasks, const Task& task) {
    dispatch(tasks, [](const void* t, int i) { (*static_cast<const Task*>(t))(i); }, &task);
  }

  // The same for tasks that read the weights at weights_of(i). A thread takes those of its own node first.
  template <class WeightsOf, class Task>
  void run_near(int tasks, const WeightsOf& weights_of, const Task& task) {
    std::vector<int> homes(nodes_.size() > 1 ? tasks : 0);
    for (size_t i = 0; i < homes.size(); i++) homes[i] = int(stripe_of(weights_of(int(i))) % nodes_.size());
    dispatch(tasks, [](const void* t, int i) { (*static_cast<const Task*>(t))(i); }, &task, homes);
  }

  // Calls task(row) for each row, in runs long enough to be worth handing to another thread.
  template <class Task>
  void for_rows(int rows, int64_t width, const Task& task) {
    const int each = int(std::max<int64_t>(1, kTaskElements / std::max<int64_t>(width, 1)));
    run((rows + each - 1) / each, [&](int i) {
      for (int row = i * each; row < std::min(rows, (i + 1) * each); row++) task(int64_t(row));
    });
  }

 private:
  static constexpr int64_t kTaskElements = 16384;
  using Call = void (*)(const void*, int);

  struct alignas(64) Queue {
    std::atomic<int> unclaimed{0};  // may fall below zero
    std::vector<int> tasks;         // from the last to the first
  };

  void dispatch(int tasks, Call call, const void* context, const std::vector<int>& homes = {});
  void run_traced(int tasks, Call call, const void* context);
  bool has_tasks() const;
  bool work(int node);
  void serve(int node);
  void stop();

  const std::vector<NumaNode> nodes_;
  std::vector<Queue> queues_;
  std::vector<std::thread> workers_;
  std::mutex caller_, sleep_;
  std::condition_variable wake_;
  // A thread reads these two, and its queue's list, only while it holds a task, when they cannot change.
  Call call_ = nullptr;
  const void* context_ = nullptr;
  std::exception_ptr failure_;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace isobatch
