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

Threads::Threads(int count) {
  try {
    for (int i = 1; i < count; i++) workers_.emplace_back([this] { serve(); });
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

void Threads::dispatch(int tasks, Call call, const void* context) {
  FloatMode mode;
  if (tasks <= 1 || workers_.empty()) {
    for (int i = 0; i < tasks; i++) call(context, i);
    return;
  }
  std::lock_guard one_caller(caller_);
  call_ = call;
  context_ = context;
  tasks_ = tasks;
  unfinished_ = tasks;
  unclaimed_ = tasks;
  if (sleepers_ > 0) {
    std::lock_guard lock(sleep_);
    wake_.notify_all();
  }
  while (work_once()) {
  }
  if (!spin_until([&] { return unfinished_ == 0; })) {
    while (unfinished_ != 0) std::this_thread::yield();
  }
  if (std::exception_ptr failure = failure_) {
    failure_ = nullptr;
    std::rethrow_exception(failure);
  }
}

bool Threads::work_once() {
  int left = unclaimed_;
  do {
    if (left == 0) return false;
  } while (!unclaimed_.compare_exchange_weak(left, left - 1));
  try {
    call_(context_, tasks_ - left);
  } catch (...) {
    std::lock_guard lock(sleep_);
    failure_ = std::current_exception();
  }
  unfinished_--;
  return true;
}

void Threads::serve() {
  FloatMode mode;
  const auto called = [&] { return unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    if (work_once() || spin_until(called)) continue;
    std::unique_lock lock(sleep_);
    sleepers_++;
    // One wait, not a loop: the tasks may be gone on waking, and more usually follow at once.
    if (!called()) wake_.wait(lock);
    sleepers_--;
  }
}

}  // namespace isobatch
