// Array types and checks at the boundary with Python. Past it, the kernels trust their arguments.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <stdexcept>

#include "../scratch.h"

namespace isobatch {

namespace nb = nanobind;

template <class T, int kDims>
using Array = nb::ndarray<T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;
using Rows = Array<const float, 2>;
using Ints = Array<const int32_t, 1>;
template <class T>
using Result = nb::ndarray<nb::numpy, T>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Indices>
void require_below(const Indices& indices, int64_t limit, const char* message) {
  for (size_t i = 0; i < indices.size(); i++)
    require(indices.data()[i] >= 0 && indices.data()[i] < limit, message);
}

// A named tuple's first fields, in order.
template <class... Fields>
void read_fields(nb::handle tuple, Fields&... fields) {
  int index = 0;
  ((fields = nb::cast<Fields>(tuple[index++])), ...);
}

// An uninitialised array whose memory is recycled when Python drops it.
template <class T, class... Sizes>
Result<T> result(Sizes... sizes) {
  auto memory = std::make_unique<Scratch>((sizeof(T) * ... * size_t(sizes)));
  nb::capsule owner(memory.get(), [](void* p) noexcept { delete static_cast<Scratch*>(p); });
  return Result<T>(memory.release()->template as<T>(), {size_t(sizes)...}, owner);
}

template <class Call>
void without_gil(const Call& call) {
  nb::gil_scoped_release released;
  call();
}

}  // namespace isobatch
