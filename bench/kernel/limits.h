/* The machine's own limits, which benchmark results are shares of. */
#ifndef BENCH_LIMITS_H
#define BENCH_LIMITS_H

#include <stddef.h>

enum limit { LIMIT_F32, LIMIT_AVX2, LIMIT_BF16, LIMIT_MEMORY };

/* One short trial on `threads` threads, in FLOP or bytes a second. 0 if the CPU lacks it. */
double limit_trial(enum limit limit, int threads);

/* Memory that is already mapped, on huge pages where the system gives them. Exits on failure. */
void *resident_alloc(size_t bytes);

/* A working set that no cache holds. */
#define BEYOND_CACHE_BYTES ((size_t)1 << 30)

#endif
