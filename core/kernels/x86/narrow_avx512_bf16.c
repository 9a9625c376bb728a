/* The narrow kernel for bf16 rows, with vdpbf16ps. */
#define STORED ATTN_BF16

#include "narrow_16_bit.h"

INLINE vec multiply_add(__m512i a, __m512i b, vec sum)
{
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

INLINE float to_halves(vec x[], int vectors, int top)
{
    (void)top;
    for (int v = 0; v < vectors; v += 2)
        x[v / 2] = (vec)_mm512_cvtne2ps_pbh(x[v + 1], x[v]);
    return 0;
}

const struct kernel narrow_bf16_avx512 = NARROW_16_BIT_KERNEL("narrow_bf16_avx512");
