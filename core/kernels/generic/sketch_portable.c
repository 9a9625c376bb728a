/* Reads sketches in portable vectors. Codes are so small that a run adds up in 16 bits. */
#include "simd_portable.h"

INLINE uvec add_dots(uvec sum, uvec codes, uvec query)
{
    typedef int16_t shorts __attribute__((vector_size(sizeof(uvec))));
    shorts even = ((shorts)codes & 0xff) * ((shorts)(query << 8 & 0xff00ff00) >> 8);
    return (uvec)((shorts)sum + even + ((shorts)codes >> 8) * ((shorts)query >> 8));
}

INLINE ivec total_dots(uvec sum)
{
    return ((ivec)(sum << 16) >> 16) + ((ivec)sum >> 16);
}

#include "sketch_kernels.h"

const struct sketch_ops sketch_ops_portable = SKETCH_OPS;
