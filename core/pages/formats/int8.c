#include "int8.h"

#include <math.h>
#include <string.h>

float largest_magnitude(const float *row, int width)
{
    /* Magnitudes order as their bits do, with infinity and NaN on top. */
    int32_t largest = 0;
    for (int i = 0; i < width; i++) {
        int32_t bits;
        memcpy(&bits, &row[i], sizeof bits);
        bits &= INT32_MAX;
        largest = bits > largest ? bits : largest;
    }
    float value;
    memcpy(&value, &largest, sizeof value);
    return value;
}

uint16_t quantise(int8_t *to, const float *row, int width)
{
    enum { BF16_LEAST_NORMAL = 0x0080 };
    float largest = largest_magnitude(row, width);
    if (!isfinite(largest)) {
        memset(to, 0, (size_t)width);
        return BF16_NAN;
    }
    union {
        int32_t bits;
        float value;
    } scale = {.value = largest / 127};
    uint16_t rounded_up = (uint16_t)max64((scale.bits + 0xffff) >> 16, BF16_LEAST_NORMAL);
    scale.bits = rounded_up << 16;
    for (int i = 0; i < width; i++) {
        float nearest = row[i] / scale.value + 0x1.8p23f - 0x1.8p23f;
        to[i] = (int8_t)nearest;
    }
    return rounded_up;
}

static bool encode(const struct kv_format *format, const struct row_ops *ops, const float *row,
                   int width, char *to, uint16_t *scale)
{
    (void)format, (void)ops;
    *scale = quantise((int8_t *)to, row, width);
    return *scale < 0x7c00; /* 127 times it is finite */
}

const struct kv_format format_int8 = {ATTN_I8, encode, .quantised = true, .least_saving = 3};
