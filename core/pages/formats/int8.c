#include "int8.h"

#include <math.h>
#include <string.h>

/* Fixed signs, then the orthonormal Walsh-Hadamard transform; `size` is a power of two. Each round
 * writes sums to the first half and differences to the second, a form that vectorises at every
 * stride. */
static void hadamard(float *row, int size)
{
    float spare[ATTN_MAX_HEAD_DIM], *from = row, *to = spare, unit = 1 / sqrtf((float)size);
    ptrdiff_t half = size / 2;
    /* Without irregular signs, a common offset, or what an earlier transform has spread, would pile
     * up in a few channels. */
    for (uint32_t i = 0; i < (uint32_t)size; i++)
        row[i] *= 1 - 2 * (float)(int)(i * i * UINT32_C(0x9e3779b1) >> 31);
    for (int round = size; round > 1; round /= 2) {
        for (ptrdiff_t i = 0; i < half; i++) {
            to[i] = from[2 * i] + from[2 * i + 1];
            to[half + i] = from[2 * i] - from[2 * i + 1];
        }
        float *filled = to;
        to = from;
        from = filled;
    }
    for (int i = 0; i < size; i++)
        row[i] = from[i] * unit; // NOLINT(clang-analyzer-core.Undefined*): size is even or 1
}

void rotate(float *row, int width)
{
    int size = 1 << (31 - __builtin_clz((unsigned)width));
    hadamard(row, size);
    if (size < width)
        hadamard(row + width - size, size);
}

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

const struct kv_format format_int8 = {ATTN_I8, encode, .quantised = true};
