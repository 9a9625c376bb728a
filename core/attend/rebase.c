#include "rebase.h"

#include <math.h>
#include <string.h>

void rebase_queries(const char *queries[], attn_dtype dtype, int rows, const uint32_t *gains,
                    const struct transform_layout *layout, const struct row_ops *ops, float *room)
{
    float factors[ATTN_MAX_HEAD_DIM];
    gains_unpack(factors, gains, layout);
    for (int r = 0; r < rows; r++, room += padded(layout->width)) {
        ops->to_f32(room, queries[r], dtype, layout->width);
        gains_apply(room, factors, layout);
        queries[r] = (const char *)room;
    }
}

void rebase_set_aside(struct rebased_tile *rebased, const struct tile *tile, const float *output,
                      float unit, const struct transform_layout *layout, const struct row_ops *ops)
{
    _Alignas(CACHE_LINE) float factors[ATTN_MAX_HEAD_DIM], centre[ATTN_MAX_HEAD_DIM];
    int width = tile->value_dim;
    ptrdiff_t stride = padded(width);
    for (int d = 0; d < width; d++) {
        factors[d] = 1;
        centre[d] = 0;
    }
    if (layout->of_values)
        gains_unpack(factors, rebased->basis.gains, layout);
    if (rebased->basis.value_centre)
        ops->to_f32(centre, (const char *)rebased->basis.value_centre, ATTN_BF16, width);
    if (!rebased->set_aside) {
        memset(rebased->output, 0, sizeof(float) * (size_t)(tile->rows * stride));
        memcpy(rebased->max, tile->max, sizeof rebased->max);
        memset(rebased->sum, 0, sizeof rebased->sum);
    }
    for (int r = 0; r < tile->rows; r++, output += stride) {
        float decay = expf(unit * (rebased->max[r] - tile->max[r])),
              weight = tile->sum[r] - rebased->sum[r] * decay, /* of the keys in this basis */
                  *total = rebased->output + r * stride;
        for (int d = 0; d < width; d++)
            total[d] = total[d] * decay + (output[d] * factors[d] + weight * centre[d]);
        rebased->max[r] = tile->max[r];
        rebased->sum[r] = tile->sum[r];
    }
    rebased->set_aside = true;
    rebased->stepped = false;
}
