#include "core/kernels/x86/simd_avx512.h"

#define multiply_add  vec_fma
#define FLOP_PER_LANE 2

#include "loops.h"

const struct probe probe_avx512 = {arithmetic, read};
