/* Checks of single tensors. Each names the tensor and the rule that it breaks. */
#ifndef ATTN_CHECKS_H
#define ATTN_CHECKS_H

#include "view.h"

enum kind { FLOATS = 1, INTEGERS = 2, BOOLS = 4, FP8 = 8 };

attn_status check_tensor(const attn_tensor *tensor, const char *name, int kinds, int least_rank,
                         attn_error *error);

/* Checks a tensor, which may be absent, of one value for `each` sequence or head. */
attn_status check_vector(const attn_tensor *tensor, const char *name, enum kind kind, int64_t size,
                         const char *each, attn_error *error);

/* An integer mask with other values than 0 and 1 was probably meant to be added. */
attn_status check_zeros_and_ones(const struct view *mask, struct extent shape, const char *name,
                                 attn_error *error);

/* Kernels read a row as one run, so the elements along the last axis must be neighbours. */
attn_status check_strides(const attn_tensor *tensor, const struct strides *strides,
                          const char *name, attn_error *error);

/* An element of a checked integer tensor, at most 2^62. */
static inline int64_t integer_at(const attn_tensor *tensor, int64_t index)
{
    double value = attn_load(tensor->data, tensor->dtype, (size_t)index);
    return (int64_t)(value < 0x1p62 ? value : 0x1p62);
}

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

#endif
