#include "widen.h"

#include "core/problem/checks.h"

#include <stdlib.h>

struct scaled {
    const char *name, *scale_name;
    attn_tensor *tensor;
    const attn_tensor *scale;
    struct strides *strides;
    bool packed;
};

/* A scale is one number, or [heads], or [batch, heads], or has its tensor's rank. Each of its sizes
 * must divide the tensor's, and an entry then serves that many neighbours. */
static attn_status view_scale(const struct scaled *each, attn_layout layout, struct view *view,
                              struct extent *shape, attn_error *error)
{
    attn_tensor scale = *each->scale;
    struct extent whole = extent_of(each->tensor, layout);
    TRY(check_tensor(&scale, each->scale_name, FLOATS, 0, error));
    if (scale.rank != each->tensor->rank && scale.rank <= 2) {
        struct extent given = extent_of(&scale, ATTN_BHLD);
        scale = (attn_tensor){scale.data, scale.dtype, 4, {given.size[2], given.size[3], 1, 1}};
        layout = ATTN_BHLD;
    }
    *view = view_of(&scale, layout);
    *shape = extent_of(&scale, layout);
    for (int axis = 0; axis < 4; axis++)
        if (whole.size[axis] % shape->size[axis])
            return attn_fail(
                error, ATTN_INVALID, each->scale_name,
                "%s has shape %s, but must be one number, [heads] or [batch, heads], or have sizes "
                "that divide those of %s, %s",
                each->scale_name, format_shape(each->scale->shape, each->scale->rank).text,
                each->name, format_shape(each->tensor->shape, each->tensor->rank).text);
    return ATTN_OK;
}

static attn_status widen(const struct scaled *each, attn_layout layout, void **copy,
                         attn_error *error)
{
    attn_tensor wide = *each->tensor;
    wide.dtype = ATTN_F32;
    TRY(check_tensor(&wide, each->name, FLOATS, 2, error));
    TRY(check_strides(each->tensor, each->strides, each->name, error));
    struct view scales = {(char *)&(double){1}, .dtype = ATTN_F64};
    struct extent parts = {{1, 1, 1, 1}}, shape = extent_of(&wide, layout);
    if (each->scale->dtype)
        TRY(view_scale(each, layout, &scales, &parts, error));
    if (!(wide.data = *copy = malloc(attn_tensor_bytes(&wide))))
        return out_of_memory(error);
    struct view from = view_strided(each->tensor, each->strides, layout), to = view_of(&wide, layout);
    int64_t heads = shape.size[HEAD], rows = shape.size[ROW], run[4];
    for (int axis = 0; axis < 4; axis++)
        run[axis] = shape.size[axis] / parts.size[axis];
    for (int64_t at = 0; at < shape.size[BATCH] * heads * rows; at++) {
        int64_t b = at / rows / heads, h = at / rows % heads, i = at % rows;
        const char *factors = view_row(&scales, b / run[BATCH], h / run[HEAD], i / run[ROW]);
        for (int64_t d = 0; d < shape.size[COLUMN]; d++)
            attn_store(view_row(&to, b, h, i), ATTN_F32, (size_t)d,
                       attn_load(view_row(&from, b, h, i), from.dtype, (size_t)d) *
                           attn_load(factors, scales.dtype, (size_t)(d / run[COLUMN])));
    }
    *each->tensor = wide;
    *each->strides = (struct strides){0};
    return ATTN_OK;
}

attn_status widen_request(struct widening *widening, struct request *r, attn_error *error)
{
    bool queries_packed = r->cu_seqlens_q.dtype, keys_packed = r->cu_seqlens_k.dtype;
    const struct scaled all[WIDENED] = {
        {"q", "q_scale", &r->q, &r->q_scale, &r->q_strides, queries_packed},
        {"k", "k_scale", &r->k, &r->k_scale, &r->k_strides, keys_packed},
        {"v", "v_scale", &r->v, &r->v_scale, &r->v_strides, keys_packed},
        {"candidate", NULL, &r->candidate, &(attn_tensor){0}, &(struct strides){0}, queries_packed}};
    *widening = (struct widening){.queries = r->q.dtype, .candidate = r->candidate.dtype};
    for (int i = 0; i < WIDENED; i++) {
        const struct scaled *each = &all[i];
        if (each->scale->dtype && !r->candidate.dtype)
            return attn_fail(error, ATTN_INVALID, each->scale_name,
                             "%s is for a diagnosis, but tensor candidate is missing",
                             each->scale_name);
        if (r->candidate.dtype && attn_dtype_size(each->tensor->dtype) &&
            (is_fp8(each->tensor->dtype) || each->scale->dtype)) {
            TRY(widen(each, each->packed ? ATTN_BLHD : r->options.layout, &widening->copies[i], error));
            widening->bytes += (double)attn_tensor_bytes(each->tensor);
        }
    }
    return ATTN_OK;
}

void widening_free(struct widening *widening)
{
    for (int i = 0; i < WIDENED; i++)
        free(widening->copies[i]);
}
