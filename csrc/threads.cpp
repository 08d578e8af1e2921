#include "threads.h"

#include <cfenv>
#include <chrono>

namespace isobatch {
namespace {

// Long enough to span the Python between two kernels, short enough not to hold a core through a pause.
constexpr auto kSpinTime = std::chrono::microseconds(500);

#if defined(__x86_64__)
constexpr uint64_t kIeeeMode = 0x1f80;  // MXCSR: exceptions masked, no flushing
uint64_t read_mode() { return __builtin_ia32_stmxcsr(); }
void write_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(unsigned(mode)); }
void relax() { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kIeeeMode = 0;  // FPCR
uint64_t read_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
constexpr uint64_t kIeeeMode = FE_TONEAREST;
uint64_t read_mode() { return std::fegetround(); }
void write_mode(uint64_t mode) { std::fesetround(int(mode)); }
void relax() {}
#endif

// Busy-waits for `ready` for up to kSpinTime.
template <class Ready>
bool spin_until(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; i++) {
      if (ready()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

FloatMode::FloatMode() : saved_(read_mode()) { write_mode(kIeeeMode); }
FloatMode::~FloatMode() { write_mode(saved_); }

Threads::Threads(int count, std::vector<NumaNode> nodes)
    : nodes_(std::move(nodes)), queues_(count > 1 ? std::max<size_t>(nodes_.size(), 1) : 0) {
  try {
    for (int i = 1; i < count; i++) workers_.emplace_back([this, i] { serve(i % int(queues_.size())); });
  } catch (...) {
    stop();
    throw;
  }
}

Threads::~Threads() { stop(); }

void Threads::stop() {
  {
    std::lock_guard lock(sleep_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

bool Threads::place(const void* memory, size_t bytes) {
  if (nodes_.empty() || !bytes) return false;
  const char *begin = static_cast<const char*>(memory), *end = begin + bytes;
  std::atomic<bool> moved = true;
  run(int(stripe_of(end - 1) - stripe_of(begin)) + 1, [&](int i) {
    const uintptr_t stripe = stripe_of(begin) + i;
    const char* first = reinterpret_cast<const char*>(stripe * kStripeBytes);
    if (!move_to(nodes_[stripe % nodes_.size()], std::max(begin, first), std::min(end, first + kStripeBytes)))
      moved = false;
  });
  return moved;
}

void Threads::run_traced(int tasks, Call call, const void* context) {
  std::vector<double> busy(trace->threads);
  double longest = 0;
  for (int i = 0; i < tasks; i++) {
    const auto start = std::chrono::steady_clock::now();
    call(context, i);
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    *std::min_element(busy.begin(), busy.end()) += seconds;
    trace->work += seconds, longest = std::max(longest, seconds);
  }
  trace->calls += tasks > 1, trace->longest += longest;
  trace->span += *std::max_element(busy.begin(), busy.end());
}

void Threads::dispatch(int tasks, Call call, const void* context, const std::vector<int>& homes) {
  FloatMode mode;
  if (trace) return run_traced(tasks, call, context);
  if (tasks <= 1 || workers_.empty()) {
    for (int i = 0; i < tasks; i++) call(context, i);
    return;
  }
  std::lock_guard one_caller(caller_);
  call_ = call;
  context_ = context;
  unfinished_ = tasks;
  for (Queue& queue : queues_) queue.tasks.clear();
  // Tasks with no home go round the nodes, so that they still start in about their order.
  for (int i = tasks - 1; i >= 0; i--)
    queues_[homes.empty() ? i % queues_.size() : homes[i]].tasks.push_back(i);
  for (Queue& queue : queues_) queue.unclaimed = int(queue.tasks.size());
  if (sleepers_ > 0) {
    std::lock_guard lock(sleep_);
    wake_.notify_all();
  }
  work(nodes_.size() > 1 ? current_node(nodes_) : 0);
  if (!spin_until([&] { return unfinished_ == 0; })) {
    while (unfinished_ != 0) std::this_thread::yield();
  }
  if (std::exception_ptr failure = failure_) {
    failure_ = nullptr;
    std::rethrow_exception(failure);
  }
}

bool Threads::has_tasks() const {
  return std::any_of(queues_.begin(), queues_.end(), [](const Queue& queue) { return queue.unclaimed > 0; });
}

// Empties the node's queue and then the others. A claim is one subtraction, which never has to be retried.
bool Threads::work(int node) {
  int done = 0;
  for (size_t turn = 0; turn < queues_.size(); turn++) {
    Queue& queue = queues_[(node + turn) % queues_.size()];
    for (int left; queue.unclaimed > 0 && (left = queue.unclaimed--) > 0; done++) {
      try {
        call_(context_, queue.tasks[left - 1]);
      } catch (...) {
        std::lock_guard lock(sleep_);
        failure_ = std::current_exception();
      }
    }
  }
  if (done) unfinished_ -= done;
  return done;
}

void Threads::serve(int node) {
  FloatMode mode;
  if (nodes_.size() > 1) bind_to(nodes_[node]);
  const auto called = [&] { return has_tasks() || stopping_; };
  while (!stopping_) {
    if (work(node) || spin_until(called)) continue;
    std::unique_lock lock(sleep_);
    sleepers_++;
    // One wait, not a loop: the tasks may be gone on waking, and more usually follow at once.
    if (!called()) wake_.wait(lock);
    sleepers_--;
  }
}

}  // namespace isobatch
