#include "numa.h"

#include <algorithm>

#ifdef __linux__
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace isobatch {

#ifdef __linux__

void bind_to(const NumaNode& node) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  for (int cpu : node.cpus) CPU_SET(cpu, &cpus);
  sched_setaffinity(0, sizeof cpus, &cpus);  // If this fails, the thread is only slower.
}

int current_node(const std::vector<NumaNode>& nodes) {
  const int cpu = sched_getcpu();
  for (size_t i = 0; i < nodes.size(); i++) {
    if (std::count(nodes[i].cpus.begin(), nodes[i].cpus.end(), cpu)) return int(i);
  }
  return 0;
}

// mbind would cut the mapping at every stripe, and a large model has more than a process may have mappings.
bool move_to(const NumaNode& node, const void* begin, const void* end) {
  constexpr int kMoveOwnPages = 2;
  const uintptr_t size = sysconf(_SC_PAGESIZE);
  std::vector<uintptr_t> pages;
  for (auto page = uintptr_t(begin) / size * size; page < uintptr_t(end); page += size) pages.push_back(page);
  std::vector<int> targets(pages.size(), node.id), results(pages.size());
  return syscall(SYS_move_pages, 0, pages.size(), pages.data(), targets.data(), results.data(),
                 kMoveOwnPages) >= 0;
}

#else

void bind_to(const NumaNode&) {}
int current_node(const std::vector<NumaNode>&) { return 0; }
bool move_to(const NumaNode&, const void*, const void*) { return false; }

#endif

}  // namespace isobatch
