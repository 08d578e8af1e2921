// The entry points of the kernels in which a sequence's tokens meet.
#pragma once

#include "objects.h"

namespace isobatch {

struct Device {
  const Variant& variant;
  Threads threads;
};

void bind_mixers(nb::class_<Device>&);

}  // namespace isobatch
