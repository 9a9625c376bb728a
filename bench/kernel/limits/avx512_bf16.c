#include "core/kernels/x86/simd_avx512.h"

#define multiply_add(a, b, sum) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#define FLOP_PER_LANE           4

#include "loops.h"

const struct probe probe_avx512_bf16 = {arithmetic, read};
