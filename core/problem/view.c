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

struct view view_of(const attn_tensor *tensor, attn_layout layout)
{
    if (!tensor->dtype)
        return (struct view){0};
    struct view view = {.data = tensor->data, .dtype = tensor->dtype};
    struct extent shape = extent_of(tensor, ATTN_BHLD);
    int64_t stride = (int64_t)attn_dtype_size(tensor->dtype);
    for (int axis = 3; axis >= 0; axis--) {
        view.stride[axis] = shape.size[axis] == 1 ? 0 : stride;
        stride *= shape.size[axis];
    }
    apply_layout(view.stride, layout);
    return view;
}
