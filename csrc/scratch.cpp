#include "scratch.h"

#include <sys/mman.h>

#include <deque>
#include <mutex>
#include <new>
#include <utility>

namespace isobatch {

#ifdef __SANITIZE_ADDRESS__

// A rounded or recycled block would hide an overrun or a late use from the sanitizer.
constexpr std::align_val_t kAlignment{64};

Scratch::Scratch(size_t bytes, bool) : capacity_(bytes), data_(operator new(bytes, kAlignment)) {}

Scratch::~Scratch() { operator delete(data_, kAlignment); }

#else

namespace {

constexpr size_t kSmallest = 4096;
constexpr size_t kMostKept = size_t(160) << 20;

struct Block {
  void* data;
  size_t capacity;
};

struct Shelf {
  std::mutex lock;
  std::deque<Block> blocks;  // oldest first
  size_t bytes = 0;
};

// Never destroyed: arrays held by Python may outlive this library's statics.
Shelf& shelf = *new Shelf;

// Each task of an expert takes small blocks. A thread keeps its last few, which are in its core's cache, and
// so waits for no lock.
struct OwnShelf {
  static constexpr size_t kLargest = 1 << 20;
  Block blocks[4] = {};  // newest first

  ~OwnShelf() {
    for (const Block& block : blocks) {
      if (block.data) munmap(block.data, block.capacity);
    }
  }
};
thread_local OwnShelf own;

}  // namespace

Scratch::Scratch(size_t bytes, bool local) : capacity_(kSmallest) {
  while (capacity_ < bytes) capacity_ *= 2;
  local_ = local && capacity_ <= OwnShelf::kLargest;
  if (local_) {
    for (Block& block : own.blocks) {
      if (block.capacity != capacity_) continue;
      data_ = std::exchange(block, {}).data;
      return;
    }
  }
  {
    std::lock_guard guard(shelf.lock);
    // Newest first, since that one is likeliest to be in the CPU's cache.
    for (auto block = shelf.blocks.end(); block != shelf.blocks.begin();) {
      if ((--block)->capacity != capacity_) continue;
      data_ = block->data;
      shelf.bytes -= capacity_;
      shelf.blocks.erase(block);
      return;
    }
  }
  data_ = mmap(nullptr, capacity_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(data_, capacity_, MADV_HUGEPAGE);
#endif
}

Scratch::~Scratch() {
  Block spare = {data_, capacity_};
  if (local_) {
    for (Block& block : own.blocks) {
      std::swap(block, spare);
      if (!spare.data) return;
    }
  }
  std::lock_guard guard(shelf.lock);
  shelf.blocks.push_back(spare);
  shelf.bytes += spare.capacity;
  while (shelf.bytes > kMostKept && shelf.blocks.size() > 1) {
    munmap(shelf.blocks.front().data, shelf.blocks.front().capacity);
    shelf.bytes -= shelf.blocks.front().capacity;
    shelf.blocks.pop_front();
  }
}

#endif

}  // namespace isobatch
