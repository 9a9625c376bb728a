/* Attention for one row in three stages (scores, softmax, output), with a place for every flaw that
 * a diagnosis replays. With no flaw it is exact. */
#ifndef ATTN_REPLAY_H
#define ATTN_REPLAY_H

#include "core/problem/problem.h"

enum mask_flaw {
    MASK_OBEYED,
    MASK_IGNORED,
    MASK_INVERTED,
    MASK_SCALED,
    MASK_CAPPED,
    MASK_SCORE_ZERO,
    MASK_TRANSPOSED,
    MASK_FIRST_ROW
};
enum empty_flaw { EMPTY_ZERO, EMPTY_NAN, EMPTY_UNIFORM };
enum block_flaw {
    BLOCKS_OBEYED,
    BLOCKS_IGNORED,
    BLOCKS_SCORE_ZERO,
    BLOCKS_SWELL_SUM,
    BLOCKS_MULTIPLIED
};
enum exp_kind { EXP_EXACT, EXP_LINEAR, EXP_TAYLOR, EXP_CENTRED_TAYLOR, EXP_LIMIT };

/* How far from its own sequence and head a tensor is read. */
struct origin {
    int batch, head;
};

/* All zero is no flaw. Each dtype is what that quantity is rounded to. */
struct flaws {
    /* Scores. */
    attn_dtype inputs; /* q, k and v */
    attn_dtype stored_keys, stored_values;
    bool f32_dots;
    attn_dtype prescaled;
    double q_factor, k_factor; /* with `prescaled` */
    bool interleaved_heads;
    struct origin q_origin, k_origin, v_origin, mask_origin;
    int channels_lost; /* from the end of the dot product */
    attn_dtype products, scaled, biased;
    double scale_error, cap_error;  /* log2 of the ratio to the right one */
    double mask_error, slope_error; /* that ratio, less 1 */
    double clamp;                   /* log2 of the logits' largest magnitude */
    enum mask_flaw mask;
    enum block_flaw blocks;
    bool lengths_ignored, causal_ignored, softcap_ignored, alibi_ignored, realigned;
    int64_t shift, left, right; /* added to the position, and to each reach */
    int keys_added;             /* hidden keys up to a multiple of this get -inf by addition */
    /* Softmax. */
    attn_dtype unshifted; /* the maximum is not subtracted, and exp has this dtype's range */
    bool sinks_ignored;
    double sink_offset, sink_error; /* added to the sink; and its ratio to the right one, less 1 */
    double zero_keys; /* log2 of one more than their count; their values are zero too */
    int padded_to;    /* more such keys fill each sequence to a multiple of this */
    enum exp_kind exp;
    double exp_parameter;
    attn_dtype weights, sum;
    bool weights_scaled;   /* by 256 while they are rounded */
    attn_dtype lse, probs; /* the logarithm of the sum, and the weights after the division */
    int sum_tile;          /* keys between roundings of the sum */
    bool online;           /* the maximum is a running one, by such tiles */
    enum empty_flaw empty;
    /* Output. */
    int values_multiplied; /* hidden values up to a multiple of this are multiplied by 0 */
    attn_dtype accumulator;
    double gain_error;
    attn_dtype output;
};

/* Has the flaws of both. Where they differ, those of `more` count. */
struct flaws flaws_joined(struct flaws flaws, const struct flaws *more);

/* One query row, with room for every stage's result. */
struct row_replay {
    const struct problem *problem;
    const struct row_ops *ops;
    int64_t batch;
    struct row_id id;
    int64_t count;          /* the keys that lie in memory: the sequence's, and then unused ones */
    double *logits, *probs; /* [count] */
    double sum;             /* what the weights were divided by */
    double output[ATTN_MAX_HEAD_DIM];
    bool empty; /* the softmax had no key */
    /* The pipeline's own. */
    double *keys, *values, *dots, *entries; /* `entries` is the mask's row */
    struct flaws loaded, dotted;            /* what those were made with */
    bool has_keys, has_dots;
};

/* False if memory ran out. Call replay_close either way. */
bool replay_open(struct row_replay *replay, const struct problem *problem,
                 const struct row_ops *ops, int64_t batch, struct row_id id);
void replay_close(struct row_replay *replay);

void stage_scores(struct row_replay *replay, const struct flaws *flaws); /* fills `logits` */
void stage_softmax(struct row_replay *replay,
                   const struct flaws *flaws); /* from `logits` to `probs` */
void stage_output(struct row_replay *replay,
                  const struct flaws *flaws); /* from `probs` to `output` */

#endif
