/* Attention as its definition reads, one row at a time. It shares no code with the library's. */
#ifndef TESTS_NAIVE_H
#define TESTS_NAIVE_H

#include "core/problem/request.h"

struct naive {
    const struct request *request;
    int64_t batch, q_heads, kv_heads, q_rows, kv_rows, head_dim, value_dim;
    double *q, *k, *v, *largest_values, *logits, *weights;
};

struct naive_row {
    int64_t batch, head, index; /* the caller's */
    int64_t keys;               /* visible */
    double output[ATTN_MAX_HEAD_DIM], lse;
    /* For error bounds: the weighted mean of |v|, and the largest sum of a logit's |terms|. */
    double magnitude[ATTN_MAX_HEAD_DIM], logit_size;
    double largest; /* of the visible values' magnitudes */
    /* The weight of the keys that the fast softmax may drop, and their part of `magnitude`. */
    double droppable, droppable_magnitude[ATTN_MAX_HEAD_DIM];
};

struct naive naive_of(const struct request *request);
void naive_free(struct naive *naive);

bool naive_sees(const struct naive *naive, int64_t batch, int64_t head, int64_t index, int64_t key);
void naive_attend(const struct naive *naive, struct naive_row *row);

#endif
