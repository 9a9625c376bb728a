/* Tensors by [batch, head, row, column]. */
#ifndef ATTN_VIEW_H
#define ATTN_VIEW_H

#include "core/kernels/kernel.h"

typedef enum { ATTN_BHLD, ATTN_BLHD } attn_layout;

enum axis { BATCH, HEAD, ROW, COLUMN };

struct extent {
    int64_t size[4];
};

/* A tensor as [batch, head, row, column], whatever its layout. An axis that is broadcast has
 * stride 0. `data` is NULL if the tensor is absent. */
struct view {
    char *data;
    attn_dtype dtype;
    int64_t stride[4];     /* bytes */
    const int64_t *starts; /* if the batch is packed: each sequence's first row */
};

/* From one element to the next along each of a tensor's axes, in elements. */
struct strides {
    bool given; /* otherwise the tensor is dense */
    int64_t of[ATTN_MAX_RANK];
};

/* A query row within a sequence. */
struct row_id {
    int64_t head, index;
};

/* Keys first to end - 1. */
struct span {
    int64_t first, end;
};

/* Missing leading axes are taken as 1. */
struct extent extent_of(const attn_tensor *tensor, attn_layout layout);

/* Views a tensor of up to four axes, with missing leading axes taken as 1. */
struct view view_strided(const attn_tensor *tensor, const struct strides *strides,
                         attn_layout layout);

static inline struct view view_of(const attn_tensor *tensor, attn_layout layout)
{
    return view_strided(tensor, &(struct strides){0}, layout);
}

/* With `starts`, views a packed tensor, [rows, heads, columns], whatever the layout. */
static inline struct view view_batch(const attn_tensor *tensor, const struct strides *strides,
                                     attn_layout layout, const int64_t *starts)
{
    struct view view = view_strided(tensor, strides, starts ? ATTN_BLHD : layout);
    view.starts = starts;
    return view;
}

static inline char *view_row(const struct view *view, int64_t batch, int64_t head, int64_t row)
{
    row += view->starts ? view->starts[batch] : 0;
    return view->data + batch * view->stride[0] + head * view->stride[1] + row * view->stride[2];
}

static inline struct rows view_rows(const struct view *view, int64_t batch, struct row_id first,
                                    int count, int width)
{
    return plain_rows(view_row(view, batch, first.head, first.index), view->stride[ROW],
                      view->dtype, count, width);
}

static inline struct rows view_one_row(const struct view *view, int64_t batch, struct row_id id,
                                       int width)
{
    return view_rows(view, batch, id, 1, width);
}

/* One element of a per-head tensor, or `otherwise` if the tensor is absent. */
static inline double head_value(const struct view *view, int64_t head, double otherwise)
{
    return view->data ? attn_load(view->data + head * view->stride[3], view->dtype, 0) : otherwise;
}

#endif
