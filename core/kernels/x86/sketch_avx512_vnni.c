/* Reads sketches with AVX-512 VNNI. */
#include "simd_avx512.h"

INLINE uvec add_dots(uvec sum, uvec codes, uvec query)
{
    add_dots_u8_i8(sum, codes, query);
    return sum;
}

INLINE ivec total_dots(uvec sum)
{
    return (ivec)sum;
}

#include "core/kernels/generic/sketch_kernels.h"

const struct sketch_ops sketch_ops_avx512_vnni = SKETCH_OPS;
