/* A backend is the list of kernels for one level of an instruction set, fastest first. */
#ifndef ATTN_BACKEND_H
#define ATTN_BACKEND_H

#include "core/runtime/cpu.h"
#include "sketch.h"

enum { MOST_KERNELS = 16 };

struct backend {
    const char *name, *simd;
    const struct row_ops *ops;
    const struct sketch_ops *sketching;
    const struct kernel *kernels[MOST_KERNELS + 1]; /* ends with NULL */
};

/* Fills in a backend that `cpu` runs, by rank. False past the last. */
bool backend_at(const struct cpu *cpu, int index, struct backend *backend);

/* By "auto", by "name" or by "name:simd". False if `cpu` runs no such backend. */
bool backend_find(const struct cpu *cpu, const char *name, struct backend *backend);

/* The first kernel that accepts the work within its precision. NULL for f64, which the reference
 * computes. */
const struct kernel *backend_choose(const struct backend *backend, const struct work *work);

/* Narrowest first. */
static const attn_dtype precisions_by_rank[] = {ATTN_I8, ATTN_BF16, ATTN_I16, ATTN_F32, ATTN_F64};

static inline int precision_rank(attn_dtype precision)
{
    int rank = 0;
    while (precisions_by_rank[rank] != precision && precisions_by_rank[rank] != ATTN_F64)
        rank++;
    return rank;
}

static inline attn_dtype wider_precision(attn_dtype precision)
{
    return precisions_by_rank[precision_rank(precision) + (precision != ATTN_F64)];
}

#endif
