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

static attn_status widen(const struct scaled *each, attn_layout layout, struct wide_copy *copy,
                         attn_error *error)
{
    static const double one = 1;
    attn_tensor wide = *each->tensor;
    wide.dtype = ATTN_F32;
    TRY(check_tensor(&wide, each->name, FLOATS, 2, error));
    TRY(check_strides(each->tensor, each->strides, each->name, error));
    struct extent parts = {{1, 1, 1, 1}};
    *copy = (struct wide_copy){.from = view_strided(each->tensor, each->strides, layout),
                               .scales = {(char *)&one, .dtype = ATTN_F64},
                               .shape = extent_of(&wide, layout)};
    if (each->scale->dtype)
        TRY(view_scale(each, layout, &copy->scales, &parts, error));
    for (int axis = 0; axis < 4; axis++)
        copy->run[axis] = copy->shape.size[axis] / parts.size[axis];
    if (!(wide.data = malloc(attn_tensor_bytes(&wide))))
        return out_of_memory(error);
    copy->to = view_of(&wide, layout);
    *each->tensor = wide;
    *each->strides = (struct strides){0};
    return ATTN_OK;
}

attn_status widening_fill(const struct widening *widening, struct control *control)
{
    for (const struct wide_copy *copy = widening->copies; copy < widening->copies + WIDENED;
         copy++) {
        const int64_t *size = copy->shape.size, *run = copy->run;
        for (int64_t at = 0; copy->to.data && at < size[BATCH] * size[HEAD] * size[ROW] &&
                             control_proceed(control, now_ns());
             at++) {
            int64_t b = at / size[ROW] / size[HEAD], h = at / size[ROW] % size[HEAD],
                    i = at % size[ROW];
            const char *from = view_row(&copy->from, b, h, i),
                       *scales =
                           view_row(&copy->scales, b / run[BATCH], h / run[HEAD], i / run[ROW]);
            for (int64_t d = 0; d < size[COLUMN]; d++)
                attn_store(view_row(&copy->to, b, h, i), ATTN_F32, (size_t)d,
                           attn_load(from, copy->from.dtype, (size_t)d) *
                               attn_load(scales, copy->scales.dtype, (size_t)(d / run[COLUMN])));
        }
    }
    return control->status;
}

attn_status widen_request(struct widening *widening, struct request *r, attn_error *error)
{
    bool queries_packed = r->cu_seqlens_q.dtype, keys_packed = r->cu_seqlens_k.dtype;
    const struct scaled all[WIDENED] = {
        {"q", "q_scale", &r->q, &r->q_scale, &r->q_strides, queries_packed},
        {"k", "k_scale", &r->k, &r->k_scale, &r->k_strides, keys_packed},
        {"v", "v_scale", &r->v, &r->v_scale, &r->v_strides, keys_packed},
        {"candidate", NULL, &r->candidate, &(attn_tensor){0}, &(struct strides){0},
         queries_packed}};
    *widening = (struct widening){.queries = r->q.dtype, .candidate = r->candidate.dtype};
    for (int i = 0; i < WIDENED; i++) {
        const struct scaled *each = &all[i];
        if (each->scale->dtype && !r->candidate.dtype)
            return attn_fail(error, ATTN_INVALID, each->scale_name,
                             "%s is for a diagnosis, but tensor candidate is missing",
                             each->scale_name);
        if (r->candidate.dtype && attn_dtype_size(each->tensor->dtype) &&
            (is_fp8(each->tensor->dtype) || each->scale->dtype)) {
            TRY(widen(each, each->packed ? ATTN_BLHD : r->options.layout, &widening->copies[i],
                      error));
            widening->bytes += (double)attn_tensor_bytes(each->tensor);
        }
    }
    return ATTN_OK;
}

void widening_free(struct widening *widening)
{
    for (int i = 0; i < WIDENED; i++)
        free(widening->copies[i].to.data);
}
