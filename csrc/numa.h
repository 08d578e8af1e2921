// Weights lie on the NUMA nodes in stripes, by their addresses, so a task's node follows from what it reads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace isobatch {

struct NumaNode {
  int id;  // as Linux numbers them
  std::vector<int> cpus;
};

// Two huge pages: a small expert mostly lies within one stripe, and a large matrix has some on each node.
constexpr uintptr_t kStripeBytes = 4 << 20;

inline uintptr_t stripe_of(const void* address) {
  return reinterpret_cast<uintptr_t>(address) / kStripeBytes;
}

// Keeps the calling thread on the node's CPUs.
void bind_to(const NumaNode&);

// The place in `nodes` of the one that the calling thread is on, or 0.
int current_node(const std::vector<NumaNode>& nodes);

// Moves the pages of a range to a node. Says whether the system allowed it, which a container may not.
bool move_to(const NumaNode&, const void* begin, const void* end);

}  // namespace isobatch
