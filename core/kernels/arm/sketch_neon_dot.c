/* Reads sketches with sdot. */
#include "simd_neon.h"

INLINE uvec add_dots(uvec sum, uvec codes, uvec query)
{
    return (uvec)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)query);
}

INLINE ivec total_dots(uvec sum)
{
    return (ivec)sum;
}

#include "core/kernels/generic/sketch_kernels.h"

const struct sketch_ops sketch_ops_neon_dot = SKETCH_OPS;
