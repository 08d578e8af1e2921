// The entry points that run a layer's experts a few at a time, for those that are on disk or on other ranks.
#pragma once

#include "mixers.h"

namespace isobatch {

void bind_tiles(nb::module_&, nb::class_<Device>&);

}  // namespace isobatch
