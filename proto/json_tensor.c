#include "json_tensor.h"

#include "values.h"

#include <math.h>
#include <nettle/base64.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ELEMENTS_PER_CHECK = 4096 };

static size_t elements_of(const attn_tensor *tensor)
{
    return attn_tensor_bytes(tensor) / attn_dtype_size(tensor->dtype);
}

static attn_status allocate(struct call *call, attn_tensor *tensor, size_t bytes, attn_error *error)
{
    tensor->data = aligned_alloc(CACHE_LINE, (size_t)round_up((int64_t)bytes + 1, CACHE_LINE));
    if (!tensor->data)
        return out_of_memory(error);
    call->owned[call->owned_count++] = tensor->data;
    return ATTN_OK;
}

static bool read_float(const json_t *value, double *number)
{
    static const double nonfinite[] = {NAN, INFINITY, -INFINITY};
    *number = json_number_value(value);
    for (size_t i = 0; json_is_string(value) && i < COUNT(nonfinite); i++)
        if (strcmp(json_string_value(value), nonfinite_name(nonfinite[i])) == 0) {
            *number = nonfinite[i];
            return true;
        }
    return json_is_number(value);
}

/* False if the dtype cannot hold the value. */
static bool store_element(const attn_tensor *tensor, size_t index, const json_t *value)
{
    double number;
    if (attn_dtype_is_float(tensor->dtype) || is_fp8(tensor->dtype)) {
        if (!read_float(value, &number))
            return false;
        attn_store(tensor->data, tensor->dtype, index, number);
        return !isfinite(number) || isfinite(attn_load(tensor->data, tensor->dtype, index));
    }
    int64_t integer = json_is_true(value);
    if (!(tensor->dtype == ATTN_BOOL && json_is_boolean(value)) && !read_integer(value, &integer))
        return false;
    attn_store(tensor->data, tensor->dtype, index, (double)integer);
    return attn_load(tensor->data, tensor->dtype, index) == (double)integer;
}

/* A walk over nested arrays that should have the sizes of `nesting`. */
struct nest {
    const char *name;
    const attn_tensor *tensor;
    attn_tensor nesting;
    size_t next;
    attn_error *error;
};

/* Checks the nesting alone until the tensor has memory: a ragged array must not size it. */
static attn_status visit(struct nest *nest, const json_t *value, int depth)
{
    const attn_tensor *tensor = nest->tensor;
    if (depth == nest->nesting.rank) {
        if (!tensor->data || store_element(tensor, nest->next++, value))
            return ATTN_OK;
        return attn_fail(nest->error, ATTN_INVALID, nest->name,
                         "element %zu of %s is %s, which its dtype, %s, cannot hold",
                         nest->next - 1, nest->name, describe_json(value).text,
                         attn_dtype_name(tensor->dtype));
    }
    size_t size = (size_t)nest->nesting.shape[depth];
    if (!json_is_array(value) || json_array_size(value) != size)
        return attn_fail(
            nest->error, ATTN_INVALID, nest->name,
            "%s is ragged: every entry at depth %d must be an array of %zu, like the first",
            nest->name, depth, size);
    for (size_t i = 0; i < size; i++)
        TRY(visit(nest, json_array_get(value, i), depth + 1));
    return ATTN_OK;
}

/* Reads sizes down the first entries, and a dtype from the first element. */
static attn_status measure(const json_t *value, const struct tensor_field *field,
                           attn_tensor *nesting, attn_error *error)
{
    *nesting = (attn_tensor){0};
    for (; json_is_array(value); value = json_array_get(value, 0)) {
        if (nesting->rank == ATTN_MAX_RANK)
            return attn_fail(error, ATTN_INVALID, field->name,
                             "%s is nested deeper than rank %d, the most", field->name,
                             ATTN_MAX_RANK);
        nesting->shape[nesting->rank++] = (int64_t)json_array_size(value);
    }
    nesting->dtype = json_is_boolean(value) ? ATTN_BOOL : field->bare;
    return ATTN_OK;
}

attn_status json_tensor_fill(struct call *call, const struct tensor_field *field,
                             const json_t *data, attn_error *error)
{
    attn_tensor *tensor = call_tensor(call, field);
    struct nest nest = {.name = field->name, .tensor = tensor, .error = error};
    TRY(measure(data, field, &nest.nesting, error));
    TRY(visit(&nest, data, 0));
    if (elements_of(&nest.nesting) != elements_of(tensor))
        return attn_fail(error, ATTN_INVALID, field->name,
                         "%s has %zu elements, but its shape needs %zu", field->name,
                         elements_of(&nest.nesting), elements_of(tensor));
    if (nest.nesting.rank > 1 &&
        memcmp(nest.nesting.shape, tensor->shape, sizeof tensor->shape) != 0)
        return attn_fail(error, ATTN_INVALID, field->name,
                         "%s's data must be flat, or nested as its shape says", field->name);
    TRY(allocate(call, tensor, attn_tensor_bytes(tensor), error));
    return visit(&nest, data, 0);
}

static attn_status read_base64(struct call *call, const struct tensor_field *field,
                               const json_t *text, attn_error *error)
{
    attn_tensor *tensor = call_tensor(call, field);
    size_t length = json_string_length(text), decoded = BASE64_DECODE_LENGTH(length);
    TRY(allocate(call, tensor, decoded, error));
    struct base64_decode_ctx decoder;
    base64_decode_init(&decoder);
    if (!json_is_string(text) ||
        !base64_decode_update(&decoder, &decoded, tensor->data, length, json_string_value(text)) ||
        !base64_decode_final(&decoder))
        return attn_fail(error, ATTN_INVALID, field->name,
                         "%s's base64 must be a string in the standard alphabet, with padding",
                         field->name);
    if (decoded != attn_tensor_bytes(tensor))
        return attn_fail(error, ATTN_INVALID, field->name,
                         "%s's base64 holds %zu bytes, but its dtype and shape need %zu",
                         field->name, decoded, attn_tensor_bytes(tensor));
    return ATTN_OK;
}

static attn_status read_typed(struct call *call, const struct tensor_field *field, json_t *object,
                              attn_error *error)
{
    static const char *const keys[] = {"dtype", "shape", "data", "base64", NULL};
    const json_t *data = json_object_get(object, "data"),
                 *base64 = json_object_get(object, "base64");
    TRY(check_keys(object, keys, field->name, error));
    TRY(read_tensor_type(json_object_get(object, "dtype"), json_object_get(object, "shape"),
                         field->name, call_tensor(call, field), error));
    if (!data == !base64)
        return attn_fail(error, ATTN_INVALID, field->name, "%s must have either data or base64",
                         field->name);
    return data ? json_tensor_fill(call, field, data, error)
                : read_base64(call, field, base64, error);
}

static attn_status check_bare_mask(const attn_tensor *mask, attn_error *error)
{
    bool has_one = false;
    for (size_t i = 0, count = elements_of(mask); i < count; i++) {
        double value = attn_load(mask->data, mask->dtype, i);
        if (value != 0 && value != 1)
            return ATTN_OK;
        has_one |= value == 1;
    }
    if (!has_one)
        return ATTN_OK;
    return attn_fail(
        error, ATTN_INVALID, "mask",
        "mask holds only 0 and 1, which is ambiguous: write true and false (a bool mask) to "
        "attend and hide, or {\"dtype\": \"f32\", \"shape\": [...], \"data\": [...]} to add "
        "the numbers to the scores");
}

attn_status json_tensor_read(struct call *call, const struct tensor_field *field, json_t *value,
                             attn_error *error)
{
    if (json_is_object(value))
        return read_typed(call, field, value, error);
    attn_tensor *tensor = call_tensor(call, field);
    TRY(measure(value, field, tensor, error));
    TRY(json_tensor_fill(call, field, value, error));
    return tensor == &call->request.mask && tensor->dtype != ATTN_BOOL
               ? check_bare_mask(tensor, error)
               : ATTN_OK;
}

/* Enough digits to give back the same bits. */
static int digits_of(attn_dtype dtype)
{
    return dtype == ATTN_F64 || !attn_dtype_is_float(dtype) ? 17 : 9;
}

size_t json_data_bound(const attn_tensor *tensor, bool base64)
{
    size_t element = (size_t)digits_of(tensor->dtype) + sizeof "-.e-308";
    return 128 + (base64 ? BASE64_ENCODE_RAW_LENGTH(attn_tensor_bytes(tensor))
                         : elements_of(tensor) * element);
}

static char *write_element(char *text, attn_dtype dtype, double value)
{
    if (dtype == ATTN_BOOL)
        return stpcpy(text, value ? "true" : "false");
    if (!isfinite(value))
        return text + sprintf(text, "\"%s\"", nonfinite_name(value));
    if (value == 0 && signbit(value))
        return stpcpy(text, "-0.0"); /* parsers read -0 as the integer 0 */
    return text + sprintf(text, "%.*g", digits_of(dtype), value);
}

char *json_data_write(char *text, const attn_tensor *tensor, bool base64, struct control *control)
{
    text = write_shape(text, tensor);
    if (base64) {
        text = stpcpy(text, ",\"base64\":\"");
        base64_encode_raw(text, attn_tensor_bytes(tensor), tensor->data);
        return stpcpy(text + BASE64_ENCODE_RAW_LENGTH(attn_tensor_bytes(tensor)), "\"");
    }
    text = stpcpy(text, ",\"data\":[");
    for (size_t i = 0, count = elements_of(tensor); i < count; i++) {
        if (i % ELEMENTS_PER_CHECK == ELEMENTS_PER_CHECK - 1 && !control_proceed(control, now_ns()))
            break;
        if (i)
            *text++ = ',';
        text = write_element(text, tensor->dtype, attn_load(tensor->data, tensor->dtype, i));
    }
    return stpcpy(text, "]");
}
