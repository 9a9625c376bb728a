/* What a run reports. docs/api.md gives the meanings. */
#ifndef ATTN_METRICS_H
#define ATTN_METRICS_H

#include "request.h"

#include <math.h>

/* What quantising has cost the rows of a write, as sums of squares. */
struct loss {
    double error, energy;
};

static inline double loss_rel_l2(struct loss loss)
{
    return loss.error == 0 ? 0 : sqrt(loss.error / fmax(loss.energy, loss.error));
}

/* The output as returned, against the f64 reference. */
typedef struct attn_accuracy {
    int64_t rows_checked, rows_total;
    double pcc; /* NaN where undefined */
    double rel_l2, max_abs;
    int64_t nonfinite; /* NaN and infinite values in the whole output */
    bool budget_met;   /* true if there is no budget */
    int retries;
} attn_accuracy;

struct metrics {
    const char *backend, *kernel;
    attn_dtype precision; /* the narrowest arithmetic that ran */
    attn_softmax softmax;
    attn_sparse sparse;
    int64_t threads;
    double queue_ms, compute_ms, verify_ms;
    double select_ms; /* the part of compute_ms spent choosing blocks or keys */
    int64_t tokens;
    double flops;    /* 2 (D + Dv) for each visible query-key pair */
    double kv_bytes; /* of the keys and values that lengths, causal and windows leave */
    int64_t blocks_total, blocks_computed, keys_total, keys_computed;
    int64_t rows_redone; /* in f64, because f32 gave them no finite result */
    bool quantised;
    struct loss losses[2]; /* of keys and values */
    bool verified;
    attn_accuracy accuracy;
};

static inline double per_second(const struct metrics *metrics, double amount)
{
    return amount * 1e3 / (metrics->compute_ms > 1e-6 ? metrics->compute_ms : 1e-6);
}

static inline const char *softmax_name(attn_softmax softmax)
{
    return softmax == ATTN_FAST ? "fast" : "accurate";
}

static inline const char *sparse_name(attn_sparse sparse)
{
    return sparse == ATTN_XATTENTION ? "xattention" : sparse == ATTN_SKETCH ? "sketch" : "none";
}

#endif
