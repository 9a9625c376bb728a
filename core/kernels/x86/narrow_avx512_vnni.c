/* The narrow kernel for int8 rows, with vpdpwssd. */
#define STORED ATTN_I8

#include "narrow_16_bit.h"
#include "quantise_avx512.h"

INLINE vec multiply_add(__m512i a, __m512i b, vec sum)
{
    add_dots_i16(sum, a, b);
    return sum;
}

INLINE float to_halves(vec x[], int vectors, int top)
{
    return to_integers(x, vectors, top);
}

const struct kernel narrow_int16_avx512 = NARROW_16_BIT_KERNEL("narrow_int16_avx512");
