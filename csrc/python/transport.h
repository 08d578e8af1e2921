// The transport's entry points.
#pragma once

#include "../transport/courier.h"
#include "arrays.h"

namespace isobatch {

void bind_transport(nb::module_&);

}  // namespace isobatch
