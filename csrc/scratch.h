// Short-lived buffers. They are recycled because a fresh mapping costs a page fault for every 4 KB,
// which is more than the arithmetic that fills it.
#pragma once

#include <cstddef>

namespace isobatch {

// Uninitialised memory, aligned to 64 bytes.
class Scratch {
 public:
  explicit Scratch(size_t bytes);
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
};

}  // namespace isobatch
