/* The int8 form of a row: whole numbers from -127 to 127, times one bf16 scale.
 *
 * Exported sequences hold this form, so it must never change. docs/caches.md defines it. */
#ifndef ATTN_INT8_H
#define ATTN_INT8_H

#include "format.h"

enum { BF16_NAN = 0x7fc0 };

/* Not finite if some element is not. */
float largest_magnitude(const float *row, int width);

/* For rows that are padded with zeros. The sums go in parts, so that they vectorise. */
static inline float dot_product(const float *a, const float *b, int width)
{
    float parts[8] = {0}, sum = 0;
    for (int d = 0; d < width; d += 8)
        for (int i = 0; i < 8; i++)
            parts[i] += a[d + i] * b[d + i];
    for (int i = 0; i < 8; i++)
        sum += parts[i];
    return sum;
}

/* Returns the scale's bits. A row that is not finite gets the scale NaN. */
uint16_t quantise(int8_t *to, const float *row, int width);

#endif
