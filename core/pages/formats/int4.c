/* The int4 form of a row: sixteen even levels around zero, times one bf16 scale.
 *
 * With so few levels it pays to clip the largest elements, so several steps are tried. The scale
 * then gives the stored row the original's length along the original, so that errors average out
 * over many keys. Exported sequences hold this form, which docs/caches.md defines. */
#include "int8.h"

#include <math.h>
#include <string.h>

static void round_to_levels(float *levels, const float *row, int width, float factor)
{
    memset(levels, 0, sizeof *levels * (size_t)padded(width));
    for (int d = 0; d < width; d++) {
        int code = (int)(row[d] * factor + 32) - 24;
        levels[d] = (float)(code < 0 ? 0 : code > 15 ? 15 : code) - NIBBLE_MIDDLE;
    }
}

static bool encode(const struct kv_format *format, const struct row_ops *ops, const float *row,
                   int width, char *to, uint16_t *scale)
{
    (void)format, (void)ops;
    float largest = largest_magnitude(row, width), units[ATTN_MAX_HEAD_DIM],
          levels[ATTN_MAX_HEAD_DIM];
    if (!isfinite(largest) || largest == 0) {
        memset(to, 0, (size_t)row_bytes(ATTN_I4, width));
        *scale = largest == 0 ? 0 : BF16_NAN;
        return largest == 0;
    }
    memset(units, 0, sizeof *units * (size_t)padded(width));
    for (int d = 0; d < width; d++)
        units[d] = row[d] / largest;
    float best = 0, best_fit = 0;
    for (int trial = 0; trial < 4; trial++) {
        float factor = NIBBLE_MIDDLE + 0.75f * (float)trial;
        round_to_levels(levels, units, width, factor);
        float along = dot_product(levels, units, width),
              fit = along * along / dot_product(levels, levels, width);
        best = fit > best_fit ? factor : best;
        best_fit = fmaxf(fit, best_fit);
    }
    round_to_levels(levels, units, width, best);
    for (int d = 0; d < width; d += 2)
        to[d / 2] = (char)((int)(levels[d] + 8) | (int)(levels[d + 1] + 8) << 4);
    attn_store(scale, ATTN_BF16, 0,
               (double)largest * dot_product(units, units, width) /
                   dot_product(levels, units, width));
    return *scale < 0x7e00; /* 7.5 times it is finite */
}

const struct kv_format format_int4 = {ATTN_I4, encode, .quantised = true, .least_saving = 1.06,
                                      .residual = &format_bf16};
