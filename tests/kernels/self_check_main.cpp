// Prints each variant's self-check, so that the kernels can be run on another architecture without Python.
#include <cinttypes>
#include <cstdio>

#include "kernels.h"

int main() {
  isobatch::Threads threads(2);
  for (const isobatch::Variant* variant : isobatch::supported_variants()) {
    for (const auto& [kernel, hash] : isobatch::self_check(*variant, threads)) {
      std::printf("%s,%s,%" PRIu64 "\n", variant->name, kernel.c_str(), hash);
    }
  }
}
