/* The formats that keep each element as a float. */
#include "format.h"

static bool encode(const struct kv_format *format, const struct row_ops *ops, const float *row,
                   int width, char *to, uint16_t *scale)
{
    (void)scale;
    return ops->store(to, format->dtype, row, 1, width);
}

const struct kv_format format_f32 = {ATTN_F32, .encode = encode};
const struct kv_format format_f16 = {ATTN_F16, .encode = encode};
const struct kv_format format_bf16 = {ATTN_BF16, .encode = encode};
