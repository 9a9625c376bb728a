#include "view.h"

/* Swaps between the order in memory and [batch, head, row, column]. */
static void apply_layout(int64_t axes[4], attn_layout layout)
{
    if (layout == ATTN_BLHD) {
        int64_t head = axes[HEAD];
        axes[HEAD] = axes[ROW];
        axes[ROW] = head;
    }
}

struct extent extent_of(const attn_tensor *tensor, attn_layout layout)
{
    struct extent shape = {{1, 1, 1, 1}};
    for (int axis = 0; axis < tensor->rank; axis++)
        shape.size[4 - tensor->rank + axis] = tensor->shape[axis];
    apply_layout(shape.size, layout);
    return shape;
}

struct view view_strided(const attn_tensor *tensor, const struct strides *strides,
                         attn_layout layout)
{
    if (!tensor->dtype)
        return (struct view){0};
    struct view view = {.data = tensor->data, .dtype = tensor->dtype};
    int64_t size = (int64_t)attn_dtype_size(tensor->dtype), dense = 1;
    for (int axis = tensor->rank - 1; axis >= 0; dense *= tensor->shape[axis--])
        if (tensor->shape[axis] > 1)
            view.stride[4 - tensor->rank + axis] =
                size * (strides->given ? strides->of[axis] : dense);
    apply_layout(view.stride, layout);
    return view;
}
