/* What a run reports. docs/api.md gives the meanings. */
#ifndef ATTN_METRICS_H
#define ATTN_METRICS_H

#include "core/base/base.h"

#include <math.h>

/* What quantising has cost the rows of a write, as sums of squares. */
struct loss {
    double error, energy;
};

static inline double loss_rel_l2(struct loss loss)
{
    return loss.error == 0 ? 0 : sqrt(loss.error / fmax(loss.energy, loss.error));
}

struct metrics {
    const char *backend, *kernel;
    attn_dtype precision;
    attn_softmax softmax;
    attn_sparse sparse;
    int64_t threads;
    double queue_ms, compute_ms, select_ms, verify_ms;
    int64_t tokens;
    double flops, kv_bytes;
    int64_t blocks_total, blocks_computed, keys_total, keys_computed, rows_redone;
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
