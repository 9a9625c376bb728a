/* The formats that keep each element as a float. */
#include "format.h"

#include <string.h>

static bool encode(const struct kv_format *format, const struct row_ops *ops,
                   const struct rows *row, enum side side, char *to, uint16_t *scale)
{
    (void)side;
    (void)scale;
    if (row->dtype == format->dtype)
        return memcpy(to, row->data, (size_t)row->width * attn_dtype_size(row->dtype));
    _Alignas(CACHE_LINE) float floats[ATTN_MAX_HEAD_DIM];
    ops->to_f32(floats, row->data, row->dtype, row->width);
    return ops->store(to, format->dtype, floats, 1, row->width);
}

const struct kv_format format_f32 = {ATTN_F32, .encode = encode};
const struct kv_format format_f16 = {ATTN_F16, .encode = encode};
const struct kv_format format_bf16 = {ATTN_BF16, .encode = encode};
