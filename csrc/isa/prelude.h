// Everything that a variant needs from outside, included before its instruction set is switched on. Shared
// inline functions and templates are thus compiled for the baseline CPU, whichever copy the linker keeps.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../kernels.h"
#include "../scalar.h"
#include "../scratch.h"
#include "../selection.h"
#include "../tasks.h"

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(isa) PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(isa) PRAGMA(GCC push_options) PRAGMA(GCC target(isa))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL PRAGMA(GCC unroll 24)
