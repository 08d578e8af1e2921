// A pool whose threads pull numbered tasks from one counter.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace isobatch {

// Round to nearest with IEEE underflow while it lives, whatever another library set on this thread.
class FloatMode {
 public:
  FloatMode();
  ~FloatMode();

 private:
  uint64_t saved_;
};

class Threads {
 public:
  explicit Threads(int count);
  ~Threads();

  int count() const { return int(workers_.size()) + 1; }

  // Calls task(i) for each i below `tasks`. The caller works too, and waits for tasks rather than for
  // threads, so a worker that has lost its core delays nobody unless it holds a task.
  template <class Task>
  void run(int tasks, const Task& task) {
    dispatch(
        tasks, [](const void* t, int i) { (*static_cast<const Task*>(t))(i); }, &task);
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

  void dispatch(int tasks, Call call, const void* context);
  bool work_once();
  void serve();
  void stop();

  std::vector<std::thread> workers_;
  std::mutex caller_, sleep_;
  std::condition_variable wake_;
  // A thread reads these three only while it holds a task, when they cannot change.
  Call call_ = nullptr;
  const void* context_ = nullptr;
  int tasks_ = 0;
  std::exception_ptr failure_;
  alignas(64) std::atomic<int> unclaimed_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace isobatch
