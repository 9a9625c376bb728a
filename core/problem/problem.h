/* A validated request, in the form that the loop and the reference read. */
#ifndef ATTN_PROBLEM_H
#define ATTN_PROBLEM_H

#include "key_selection.h"
#include "key_source.h"
#include "request.h"

struct sequence {
    int64_t q_len, kv_len;
    int64_t shift; /* query i stands at position i + shift */
};

/* A checked copy of block_table. With one, the batch axis of k and v counts pages. */
struct block_table {
    int64_t *entries; /* [batch][width], owned */
    int64_t width, page_rows;
};

#define UNLIMITED (INT64_C(1) << 60)

struct problem {
    int64_t batch, q_heads, kv_heads, group; /* group = q_heads / kv_heads */
    int64_t q_rows, kv_rows;                 /* with padding, or else the longest sequence's */
    int64_t q_tokens;                        /* the rows that q holds for each head */
    int head_dim, value_dim;
    struct view q, k, v, mask, block_mask, sinks, slopes, output, lse;
    struct view
        mask_factors; /* positive; each head's multiplies a float mask, as in ggml's ALiBi */
    struct key_source source;      /* with a cache, k and v are only the new tokens */
    struct sequence *sequences;    /* [batch], owned */
    int64_t *q_starts, *kv_starts; /* [batch + 1], owned; if those tensors are packed */
    struct block_table pages;
    int64_t reach_left, reach_right; /* causal and the window in one; or UNLIMITED */
    int64_t block_size;
    double scale, softcap;
    attn_dtype precision; /* the narrowest allowed */
    bool fast;
    int sparse_stride;
    double sparse_threshold, sparse_min_weight;
    const struct key_selection *selections; /* [batch], if a sketch has chosen keys */
    const bool *heads;                      /* [batch][q_heads]: those to compute; NULL for all */
};

void problem_free(struct problem *problem);

/* Views a tensor that has q's rows and heads, as the output does. */
static inline struct view problem_view_like_q(const struct problem *problem,
                                              const attn_tensor *tensor,
                                              const struct strides *strides, attn_layout layout)
{
    return view_batch(tensor, strides, layout, problem->q_starts);
}

/* Views a tensor with the shape of lse, as rows of one element. */
struct view problem_view_like_lse(const struct problem *problem, const attn_tensor *tensor);
attn_tensor problem_lse(const struct problem *problem);

/* The type of a block mask that broadcasts nothing. */
attn_tensor problem_blocks(const struct problem *problem);

/* Whether, in k and in v, each head's row of a token directly follows the last head's. */
static inline bool problem_is_token_major(const struct problem *problem)
{
    const struct view *k = &problem->k, *v = &problem->v;
    return k->stride[HEAD] == row_bytes(k->dtype, problem->head_dim) &&
           v->stride[HEAD] == row_bytes(v->dtype, problem->value_dim);
}

/* Up to KEY_TILE keys and values, from `first`, a multiple of KEY_TILE, up to `end`.
 * `room` has the source's room_bytes. */
static inline void problem_fetch(const struct problem *problem, int64_t batch, int64_t kv_head,
                                 struct span keys, char *room, struct rows *key_rows,
                                 struct rows *value_rows)
{
    struct rows rows[2];
    problem->source.fetch(problem->source.context, batch, kv_head, keys.first,
                          (int)min64(keys.end - keys.first, KEY_TILE), room, rows);
    *key_rows = rows[KEYS];
    *value_rows = rows[VALUES];
}

/* NULL if the sequence is read in full. */
static inline const struct key_selection *problem_key_selection(const struct problem *problem,
                                                                int64_t batch)
{
    return problem->selections && problem->selections[batch].chosen ? &problem->selections[batch]
                                                                    : NULL;
}

/* The mean number of keys that lengths, causal and the window leave to a query of the sequence. */
double problem_mean_keys(const struct problem *problem, int64_t batch);

/* For a key head that this many query rows read. */
static inline struct work problem_work(const struct problem *problem, int64_t rows)
{
    return (struct work){rows,
                         problem->head_dim,
                         problem->value_dim,
                         problem->source.dtypes[KEYS],
                         problem->source.dtypes[VALUES],
                         problem->precision,
                         .mixed = problem->source.mixed};
}

/* The keys that lengths, causal and the window leave to query `index`. Both ends grow with
 * `index`, and end >= first. */
static inline struct span problem_span(const struct problem *problem, int64_t batch, int64_t index)
{
    const struct sequence *sequence = &problem->sequences[batch];
    int64_t position = index + sequence->shift;
    return (struct span){clamp64(position - problem->reach_left, 0, sequence->kv_len),
                         clamp64(position + problem->reach_right + 1, 0, sequence->kv_len)};
}

/* The same for queries `first` to `end` - 1 together, of which there is at least one. */
static inline struct span problem_union(const struct problem *problem, int64_t batch, int64_t first,
                                        int64_t end)
{
    return (struct span){problem_span(problem, batch, first).first,
                         problem_span(problem, batch, end - 1).end};
}

#endif
