/* A probe is the tightest loop for one limit, in one instruction set. */
#ifndef BENCH_PROBE_H
#define BENCH_PROBE_H

#include <stddef.h>

struct probe {
    double (*arithmetic)(long rounds); /* returns the FLOP that it did */
    void (*read)(const char *data, size_t bytes);
};

extern const struct probe probe_portable, probe_avx2, probe_avx512, probe_avx512_bf16, probe_amx,
    probe_neon;

#endif
