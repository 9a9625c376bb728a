/* Rows of keys and values as they lie in memory, and the table of their dtypes. */
#ifndef ATTN_ROW_FORMAT_H
#define ATTN_ROW_FORMAT_H

#include "key_transform.h"

/* What the loop and the kernels ask about a dtype of rows. */
struct row_format {
    int block_elements, block_bytes; /* a row is a whole number of such blocks */
    bool scaled;                     /* each row also has a bf16 scale, which lies apart */
    bool coarse;                     /* it errs far more than 16-bit products do */
    bool block_scales;               /* each block begins with an f16 scale */
};

/* ggml's blocks. After the scale, q8_0 has a signed byte for each channel. q4_0 has the first 16
 * channels in the low bits of 16 bytes and the others in their high bits, each plus Q4_0_ZERO. */
enum { BLOCK_CHANNELS = 32, BLOCK_SCALE_BYTES = 2, Q4_0_ZERO = 8 };

/* A constant dtype folds to constants. */
static inline struct row_format row_format_of(attn_dtype dtype)
{
    switch (dtype) {
    case ATTN_F64: return (struct row_format){1, .block_bytes = 8};
    case ATTN_F32: return (struct row_format){1, .block_bytes = 4};
    case ATTN_I8: return (struct row_format){1, 1, .scaled = true};
    case ATTN_I4: return (struct row_format){2, 1, .scaled = true, .coarse = true};
    case ATTN_F8_E4M3:
    case ATTN_F8_E5M2: return (struct row_format){1, .block_bytes = 1};
    case ATTN_Q8_0: return (struct row_format){BLOCK_CHANNELS, 34, .block_scales = true};
    case ATTN_Q4_0:
        return (struct row_format){BLOCK_CHANNELS, 18, .coarse = true, .block_scales = true};
    default: return (struct row_format){1, .block_bytes = 2}; /* f16 and bf16 */
    }
}

static inline ptrdiff_t row_bytes(attn_dtype dtype, ptrdiff_t width)
{
    struct row_format format = row_format_of(dtype);
    return (ptrdiff_t)((size_t)(width + format.block_elements - 1) /
                       (size_t)format.block_elements) *
           format.block_bytes;
}

/* An int4 element is its four bits less this, and the low bits of a byte come first. */
#define NIBBLE_MIDDLE 7.5f

/* Equally spaced rows. A row stands for its elements times its scale, with its transforms undone.
 */
struct rows {
    const char *data;
    ptrdiff_t stride; /* bytes */
    attn_dtype dtype;
    int count, width;
    const uint16_t
        *scales; /* if the format is scaled: KEY_TILE of them, of which `count` are used */
    struct key_transforms transforms; /* kernels ignore these, and the loop makes up for them */
};

static inline struct rows plain_rows(const void *data, ptrdiff_t stride, attn_dtype dtype,
                                     int count, int width)
{
    return (struct rows){data, stride, dtype, count, .width = width};
}

#endif
