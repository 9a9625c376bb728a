#include "checks.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

struct shape_text format_shape(const int64_t *sizes, int rank)
{
    struct shape_text out = {"["};
    int at = 1;
    for (int axis = 0; axis < rank; axis++)
        at += sprintf(out.text + at, "%s%" PRId64, axis ? ", " : "", sizes[axis]);
    out.text[at] = ']';
    return out;
}

attn_status check_tensor(const attn_tensor *tensor, const char *name, int kinds, int least_rank,
                         attn_error *error)
{
    if (is_fp8(tensor->dtype) && !(kinds & FP8))
        return attn_fail(
            error, ATTN_INVALID, name,
            "%s has dtype %s, but fp8 is for k and v without a cache; only a diagnosis "
            "also takes it for q and candidate",
            name, attn_dtype_name(tensor->dtype));
    int kind = attn_dtype_is_float(tensor->dtype) ? FLOATS
               : is_fp8(tensor->dtype)            ? FP8
               : tensor->dtype == ATTN_BOOL       ? BOOLS
                                                  : INTEGERS;
    if (!attn_dtype_size(tensor->dtype) || !(kind & kinds))
        return attn_fail(error, ATTN_INVALID, name, "%s has dtype %s, but must be %s", name,
                         attn_dtype_name(tensor->dtype),
                         kinds & FLOATS  ? "f64, f32, f16 or bf16"
                         : kinds & BOOLS ? "bool or an integer"
                                         : "an integer");
    if (tensor->rank < least_rank || tensor->rank > ATTN_MAX_RANK)
        return attn_fail(error, ATTN_INVALID, name, "%s has rank %d, but must have rank %d to %d",
                         name, tensor->rank, least_rank, ATTN_MAX_RANK);
    size_t bytes = attn_tensor_bytes(tensor);
    if (bytes == 0 || bytes == SIZE_MAX)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s has shape %s, but every size must be at least 1%s", name,
                         format_shape(tensor->shape, tensor->rank).text,
                         bytes ? ", and their product must fit 63 bits" : "");
    if (!tensor->data)
        return attn_fail(error, ATTN_INVALID, name, "%s has no data", name);
    return ATTN_OK;
}

attn_status check_vector(const attn_tensor *tensor, const char *name, enum kind kind, int64_t size,
                         const char *each, attn_error *error)
{
    if (!tensor->dtype)
        return ATTN_OK;
    TRY(check_tensor(tensor, name, kind, 0, error));
    if (tensor->rank <= 1 && extent_of(tensor, ATTN_BHLD).size[COLUMN] == size)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, name,
                     "%s has shape %s, but must be [%" PRId64 "]: one value for each %s", name,
                     format_shape(tensor->shape, tensor->rank).text, size, each);
}

attn_status check_integers(const attn_tensor *tensor, const char *name, int64_t batch,
                           attn_error *error)
{
    return check_vector(tensor, name, INTEGERS, batch, "sequence", error);
}

attn_status check_floats_like(const attn_tensor *tensor, const char *name, const attn_tensor *model,
                              attn_error *error)
{
    if (!tensor->dtype)
        return ATTN_OK;
    TRY(check_tensor(tensor, name, FLOATS, 1, error));
    if (memcmp(extent_of(tensor, ATTN_BHLD).size, extent_of(model, ATTN_BHLD).size,
               sizeof(struct extent)) == 0)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, name, "%s has shape %s, but must be %s", name,
                     format_shape(tensor->shape, tensor->rank).text,
                     format_shape(model->shape, model->rank).text);
}

attn_status check_strides(const attn_tensor *tensor, const struct strides *strides,
                          const char *name, attn_error *error)
{
    int last = tensor->rank - 1;
    if (!strides->given || last < 0 || tensor->shape[last] == 1 || strides->of[last] == 1)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, name,
                     "%s has stride %" PRId64 " along its last axis, but that must be 1", name,
                     strides->of[last]);
}

static attn_status check_mask_row(const char *data, attn_dtype dtype, int64_t count,
                                  const char *name, attn_error *error)
{
    size_t size = attn_dtype_size(dtype), bytes = size * (size_t)count;
    uint64_t word = 0, ones = size == 1   ? UINT64_C(0x0101010101010101)
                              : size == 4 ? UINT64_C(0x100000001)
                                          : 1;
    size_t at = 0;
    for (; at + sizeof word <= bytes; at += sizeof word) {
        memcpy(&word, data + at, sizeof word);
        if (word & ~ones)
            break;
    }
    for (; at < bytes; at += size) {
        double value = attn_load(data + at, dtype, 0);
        if (value != 0 && value != 1)
            return attn_fail(error, ATTN_INVALID, name,
                             "%s holds %.0f, but an integer mask holds 1 to attend and 0 to hide",
                             name, value);
    }
    return ATTN_OK;
}

attn_status check_zeros_and_ones(const struct view *mask, struct extent shape, const char *name,
                                 attn_error *error)
{
    for (int64_t b = 0; b < shape.size[BATCH]; b++)
        for (int64_t h = 0; h < shape.size[HEAD]; h++)
            for (int64_t i = 0; i < shape.size[ROW]; i++)
                TRY(check_mask_row(view_row(mask, b, h, i), mask->dtype, shape.size[COLUMN], name,
                                   error));
    return ATTN_OK;
}
