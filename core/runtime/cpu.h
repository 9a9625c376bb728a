/* What this CPU can do. */
#ifndef ATTN_CPU_H
#define ATTN_CPU_H

#include "core/base/base.h"

enum cpu_feature {
    CPU_AVX2 = 1 << 0, /* with FMA and F16C */
    CPU_AVX2_VNNI = 1 << 1,
    CPU_AVX512 = 1 << 2, /* F, BW, DQ and VL */
    CPU_AVX512_VNNI = 1 << 3,
    CPU_AVX512_BF16 = 1 << 4,
    CPU_AMX = 1 << 5, /* bf16 and int8 tiles */
    CPU_NEON = 1 << 6,
    CPU_NEON_DOT = 1 << 7,
};

struct cpu {
    unsigned features;
    unsigned slow;       /* features that are there, but lose to f32 multiply-adds */
    unsigned refused;    /* features that the CPU has, but Linux does not let this process use */
    bool prefetch_to_l1; /* decoding is faster so than with prefetches to L2 */
    int64_t l2_bytes;    /* of one core */
};

/* The CPU is asked once. */
const struct cpu *cpu_probe(void);

#endif
