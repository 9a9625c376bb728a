/* How a cache stores a row of keys or values. A format is one file here, and one row of the table
 * in format.c. Kernels read it by its dtype. */
#ifndef ATTN_FORMAT_H
#define ATTN_FORMAT_H

#include "core/problem/key_source.h"

struct kv_format {
    attn_dtype dtype; /* of the elements, in pages and in exports; it also names the format */
    bool scaled;      /* each row has a bf16 factor */
    /* Stores one row, of any float dtype. False if what is stored may not be finite. */
    bool (*encode)(const struct kv_format *format, const struct row_ops *ops,
                   const struct rows *row, enum side side, char *to, uint16_t *scale);
    /* If set, the linear map that keys have undergone, and that queries must undergo too. */
    void (*rotate)(float *row, int width);
};

extern const struct kv_format format_f32, format_f16, format_bf16, format_int8;

/* NULL, with an error that lists the formats, if there is none of that dtype. */
const struct kv_format *format_find(attn_dtype dtype, attn_error *error);

#endif
