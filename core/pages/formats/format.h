/* How a cache stores a row of keys or values. A format is one file here, and one row of the table
 * in format.c. Kernels read it by its dtype, which core/kernels/row_format.h describes. */
#ifndef ATTN_FORMAT_H
#define ATTN_FORMAT_H

#include "core/problem/key_source.h"

struct kv_format {
    attn_dtype dtype; /* of the elements, in pages and in exports; it also names the format */
    /* Stores one row, which is padded with zeros. False if what is stored may not be finite. */
    bool (*encode)(const struct kv_format *format, const struct row_ops *ops, const float *row,
                   int width, char *to, uint16_t *scale);
    bool quantised; /* keys are rotated and have transforms, and a write reports its loss */
    double
        least_saving; /* keys stay plain unless a transform divides their squared error by this */
    /* If set, the first and the latest tokens are also kept in this format. */
    const struct kv_format *residual;
};

extern const struct kv_format format_f32, format_f16, format_bf16, format_int8, format_int4;

/* NULL, with an error that lists the formats, if there is none of that name. */
const struct kv_format *format_find(const char *name, attn_error *error);

#endif
