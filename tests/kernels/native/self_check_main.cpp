// Prints each variant's self-check, so that the kernels can be run on another architecture without Python.
#include <cinttypes>
#include <cstdio>

#include "kernels.h"

int main(int count, char** names) {
  isobatch::Threads threads(2);
  for (const isobatch::Variant* variant : isobatch::supported_variants()) {
    if (count > 1 && names[1] != std::string(variant->name)) continue;
    for (const auto& [kernel, hash] : isobatch::self_check(*variant, threads, true)) {
      std::printf("%s,%s,%" PRIu64 "\n", variant->name, kernel.c_str(), hash);
    }
  }
}
