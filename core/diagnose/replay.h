/* Attention for one row in three stages (scores, softmax, output), with a place for every flaw that
 * a diagnosis replays. With no flaw it is exact. */
#ifndef ATTN_REPLAY_H
#define ATTN_REPLAY_H

#include "core/problem/problem.h"

enum mask_flaw { MASK_OBEYED, MASK_IGNORED, MASK_INVERTED, MASK_SCALED };
enum block_flaw {
    BLOCKS_OBEYED,
    BLOCKS_IGNORED,
    BLOCKS_SCORE_ZERO,
    BLOCKS_SWELL_SUM,
    BLOCKS_MULTIPLIED
};
enum exp_kind { EXP_EXACT, EXP_LINEAR, EXP_TAYLOR, EXP_CENTRED_TAYLOR, EXP_LIMIT };

/* All zero is no flaw. Each dtype is what that quantity is rounded to. */
struct flaws {
    /* Scores. */
    attn_dtype inputs;
    bool f32_dots;
    attn_dtype prescaled;
    double q_factor, k_factor; /* with `prescaled` */
    bool interleaved_heads;
    attn_dtype products, scaled, biased;
    double scale_error; /* log2 of the ratio to the right scale */
    enum mask_flaw mask;
    enum block_flaw blocks;
    bool lengths_ignored, causal_ignored, softcap_ignored, alibi_ignored;
    int64_t shift, left, right; /* added to the position, and to each reach */
    /* Softmax. */
    attn_dtype unshifted; /* the maximum is not subtracted, and exp has this dtype's range */
    bool sinks_ignored;
    int zero_keys; /* after the last, with values of zero too */
    enum exp_kind exp;
    double exp_parameter;
    attn_dtype weights, sum;
    int sum_tile; /* keys between roundings of the sum */
    bool online;  /* the maximum is a running one, by such tiles */
    /* Output. */
    double gain_error;
    attn_dtype output;
};

/* One query row, with room for every stage's result. */
struct bench {
    const struct problem *problem;
    const struct row_ops *ops;
    int64_t batch;
    struct row_id id;
    double *logits, *probs; /* [kv_rows] */
    double output[ATTN_MAX_HEAD_DIM];
    bool empty; /* the softmax had no key */
    /* The pipeline's own. */
    double *keys, *values, *dots, *entries; /* `entries` is the mask's row */
    struct flaws loaded, dotted;            /* what `keys` and `dots` were made with */
    bool has_keys, has_dots;
};

/* False if memory ran out. Call bench_close either way. */
bool bench_open(struct bench *bench, const struct problem *problem, const struct row_ops *ops,
                int64_t batch, struct row_id id);
void bench_close(struct bench *bench);

void stage_scores(struct bench *bench, const struct flaws *flaws);  /* fills `logits` */
void stage_softmax(struct bench *bench, const struct flaws *flaws); /* from `logits` to `probs` */
void stage_output(struct bench *bench, const struct flaws *flaws);  /* from `probs` to `output` */

#endif
