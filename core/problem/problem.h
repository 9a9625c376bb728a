/* A validated request, in the form that the loop and the reference read. */
#ifndef ATTN_PROBLEM_H
#define ATTN_PROBLEM_H

#include "core/kernels/kernel.h"

/* A tensor as [batch, head, row, column], whatever its layout. An axis that is broadcast has
 * stride 0. `data` is NULL if the tensor is absent. */
struct view {
    char *data;
    attn_dtype dtype;
    int64_t stride[4]; /* bytes */
};

struct sequence {
    int64_t q_len, kv_len;
    int64_t shift;                 /* query i stands at position i + shift */
    const struct page_list *pages; /* with a cache */
};

/* A query row within a sequence. */
struct row_id {
    int64_t head, index;
};

/* Keys first to end - 1. */
struct span {
    int64_t first, end;
};

#define UNLIMITED (INT64_C(1) << 60)

struct problem {
    int64_t batch, q_heads, kv_heads, group; /* group = q_heads / kv_heads */
    int64_t q_rows, kv_rows;                 /* with padding */
    int head_dim, value_dim;
    struct view q, k, v, mask, block_mask, sinks, slopes, output, lse;
    const struct paging *paging;     /* with a cache; k and v then give only the dtype */
    struct sequence *sequences;      /* [batch], owned */
    int64_t reach_left, reach_right; /* causal and the window in one; or UNLIMITED */
    int64_t block_size;
    double scale, softcap;
    attn_dtype precision; /* the narrowest allowed */
    bool fast;
    int sparse_stride;
    double sparse_threshold;
    const bool *heads; /* [batch][q_heads]: those to compute; NULL for all */
};

/* Validation has two halves, between which a cache supplies the lengths that the masks must fit.
 * Call problem_free afterwards, whatever they return. */
attn_status problem_begin(struct problem *problem, const attn_request *request, attn_error *error);
attn_status problem_complete(struct problem *problem, const attn_request *request,
                             attn_outputs *outputs, attn_error *error);
void problem_free(struct problem *problem);

/* Checks a tensor, which may be absent, of one integer for each sequence. */
attn_status check_integers(const attn_tensor *tensor, const char *name, int64_t batch,
                           attn_error *error);

/* Checks a float tensor, which may be absent, against the shape of another. */
attn_status check_floats_like(const attn_tensor *tensor, const char *name, const attn_tensor *model,
                              attn_error *error);

struct shape_text {
    char text[4 * 22 + 3];
};

struct shape_text format_shape(const int64_t *sizes, int rank);

/* The type of a block mask that broadcasts nothing. */
attn_tensor problem_blocks(const struct problem *problem);

/* Views a tensor of up to four axes, with missing leading axes taken as 1. */
struct view view_of(const attn_tensor *tensor, attn_layout layout);

/* Up to KEY_TILE keys and values, from `first`, a multiple of KEY_TILE, up to `end`. */
void problem_fetch(const struct problem *problem, int64_t batch, int64_t kv_head, struct span keys,
                   struct rows *key_rows, struct rows *value_rows);

/* For a key head that this many query rows read. */
static inline struct work problem_work(const struct problem *problem, int64_t rows)
{
    return (struct work){rows, problem->head_dim, problem->value_dim, problem->k.dtype,
                         problem->v.dtype, problem->precision};
}

static inline char *view_row(const struct view *view, int64_t batch, int64_t head, int64_t row)
{
    return view->data + batch * view->stride[0] + head * view->stride[1] + row * view->stride[2];
}

static inline struct rows view_one_row(const struct view *view, int64_t batch, struct row_id id,
                                       int width)
{
    return (struct rows){.data = view_row(view, batch, id.head, id.index),
                         .dtype = view->dtype,
                         .count = 1,
                         .width = width};
}

/* One element of a per-head tensor, or `otherwise` if the tensor is absent. */
static inline double head_value(const struct view *view, int64_t head, double otherwise)
{
    return view->data ? attn_load(view->data + head * view->stride[3], view->dtype, 0) : otherwise;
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
