/* The masks of the graph that is being computed. All layers share one or two, so each is read
 * once, and what it says is kept until the graph ends or a node writes to its memory. */
#ifndef LLAMA_MASKS_H
#define LLAMA_MASKS_H

#include "core/base/buffer.h"
#include "core/problem/run.h"

#include <ggml.h>

enum { KEPT_MASKS = 4 };

struct kept_mask {
    const struct ggml_tensor *tensor; /* NULL if the entry is free */
    struct extent scores;             /* the shape that it was applied to */
    int node;                         /* that used it last */
    struct view summary;
    bool causal; /* it only hides, from each query, the keys of the queries after it */
    struct growing_buffer cells, kv_lens;
};

struct masks {
    struct kept_mask kept[KEPT_MASKS];
    int64_t summaries; /* made so far */
};

/* Gives the problem, which is the run's and the node's, what its mask says: lengths without the
 * padding, and either causality in the mask's place or the mask's summary. */
attn_status masks_apply(struct masks *masks, struct ggml_cgraph *graph, int node,
                        struct problem *problem, struct run *run);

void masks_forget(struct masks *masks);
void masks_free(struct masks *masks);

#endif
