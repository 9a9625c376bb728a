/* A benchmark's problem: its shapes, options and seeded tensors. */
#ifndef BENCH_WORKLOAD_H
#define BENCH_WORKLOAD_H

#include "core/plan/plan.h"

struct shape {
    int64_t batch, q_heads, kv_heads, q_len, kv_len, head_dim, value_dim;
    bool causal;
};

enum mask_kind { NO_MASK, BOOL_MASK, FLOAT_MASK };

/* How a row of the benchmark departs from the plain call. */
struct variant {
    const char *backend; /* NULL: auto */
    int threads;         /* 0: all */
    attn_layout layout;
    attn_softmax softmax;
    attn_dtype precision;
    attn_sparse sparse;
    enum mask_kind mask; /* causality is given as a dense mask */
    double density;      /* of a random block mask; 0: none */
    int64_t window;
    double softcap;
};

struct workload {
    attn_engine *engine;
    struct request request;
    void *output;
    bool memory_bound;
    /* A memory-bound workload takes turns on enough copies of K and V that none stays cached. */
    size_t copies, turn;
};

void workload_create(struct workload *workload, const struct shape *shape, attn_dtype dtype,
                     const struct variant *variant);
void workload_destroy(struct workload *workload);

/* Runs it once. Returns the milliseconds of the whole call, less those of verification. */
double workload_run(struct workload *workload, attn_verify verify, struct metrics *metrics);

#endif
