#include "core/kernels/generic/simd_portable.h"

#define multiply_add  vec_fma
#define FLOP_PER_LANE 2

#include "loops.h"

const struct probe probe_portable = {arithmetic, read};
