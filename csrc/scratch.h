// Short-lived buffers. They are recycled because a fresh mapping costs a page fault for every 4 KB,
// which is more than the arithmetic that fills it.
#pragma once

#include <cstddef>

namespace isobatch {

// Uninitialised memory, aligned to 64 bytes.
class Scratch {
 public:
  // A `local` block is one that a kernel gives back before it returns.
  explicit Scratch(size_t bytes, bool local = false);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  size_t capacity_;
  void* data_;
  bool local_ = false;
};

}  // namespace isobatch
