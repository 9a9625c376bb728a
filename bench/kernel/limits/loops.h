/* The probes' loops. Include an instruction set's header, and define multiply_add and
 * FLOP_PER_LANE, first. */
#include "probe.h"

enum { CHAINS = LANES == 16 ? 24 : 12, STREAMS = 4, AHEAD = 2048 };

static volatile float opaque; /* keeps the compiler from seeing through the loops */

static double arithmetic(long rounds)
{
    vec sums[CHAINS], a = vec_splat(opaque + 0.7310586f), b = vec_splat(opaque + 1e-3f);
    UNROLL
    for (int i = 0; i < CHAINS; i++)
        sums[i] = vec_splat(opaque);
    for (long round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++)
            sums[i] = multiply_add(a, b, sums[i]);
    }
    UNROLL
    for (int i = 0; i < CHAINS; i++)
        a += sums[i];
    volatile float result = a[0];
    (void)result;
    return (double)rounds * CHAINS * LANES * FLOP_PER_LANE;
}

/* A core reads fastest from a few prefetched streams at once. */
static void read(const char *data, size_t bytes)
{
    uvec any = {0};
    size_t stream = bytes / STREAMS / CACHE_LINE * CACHE_LINE;
    for (size_t at = 0; at + AHEAD < stream; at += CACHE_LINE) {
        UNROLL
        for (size_t s = 0; s < STREAMS; s++) {
            __builtin_prefetch(data + s * stream + at + AHEAD, 0, 2);
            any |= *(const uvec *)(data + s * stream + at);
        }
    }
    volatile uint32_t result = any[0];
    (void)result;
}
