#include "values.h"

#include "json_heap.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

struct description describe_json(const json_t *value)
{
    struct description out;
    if (json_is_string(value))
        snprintf(out.text, sizeof out.text, "\"%.64s\"", json_string_value(value));
    else if (json_is_number(value))
        snprintf(out.text, sizeof out.text, "%.15g", json_number_value(value));
    else
        snprintf(out.text, sizeof out.text, "%s",
                 !value                  ? "missing"
                 : json_is_object(value) ? "an object"
                 : json_is_array(value)  ? "an array"
                 : json_is_null(value)   ? "null"
                 : json_is_true(value)   ? "true"
                                         : "false");
    return out;
}

/* Whether the parser stopped at NaN or Infinity, as Python's json module writes them. */
static bool stopped_at_nonfinite(const char *text, size_t size, size_t stop)
{
    size_t start = stop < size ? stop : size;
    while (start > 0 && isalpha((unsigned char)text[start - 1]))
        start--;
    return size - start >= 3 &&
           (strncasecmp(text + start, "inf", 3) == 0 || strncasecmp(text + start, "nan", 3) == 0);
}

attn_status parse_json(const char *text, size_t size, const char *what, json_t **value,
                       attn_error *error)
{
    if (size == 0)
        return attn_fail(error, ATTN_INVALID, NULL, "%s is empty, but must be JSON", what);
    if (size >= 3 &&
        memcmp(text, "\xef\xbb\xbf", 3) == 0) { /* jansson 2.14 refuses a byte-order mark */
        text += 3;
        size -= 3;
    }
    json_error_t failure;
    *value = json_load_reserved(
        text, size, JSON_REJECT_DUPLICATES | JSON_DECODE_INT_AS_REAL | JSON_DECODE_ANY, &failure);
    if (*value)
        return ATTN_OK;
    if (!failure.text[0])
        return out_of_memory(error);
    return attn_fail(
        error, ATTN_INVALID, NULL, "%s is not valid UTF-8 JSON: %s at line %d, column %d%s", what,
        failure.text, failure.line, failure.column,
        stopped_at_nonfinite(text, size, (size_t)failure.position)
            ? "; JSON has no such number, so quote it: \"-Infinity\", \"Infinity\" or \"NaN\""
            : "");
}

attn_status check_keys(json_t *object, const char *const keys[], const char *what,
                       attn_error *error)
{
    if (!json_is_object(object))
        return attn_fail(error, ATTN_INVALID, NULL, "%s is %s, but must be an object", what,
                         describe_json(object).text);
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value) {
        size_t i = 0;
        while (keys[i] && strcmp(keys[i], key) != 0)
            i++;
        if (keys[i])
            continue;
        struct name_list valid = {0};
        for (i = 0; keys[i]; i++)
            name_list_add(&valid, keys[i]);
        return attn_fail(error, ATTN_INVALID, key,
                         "%s has the unknown key '%.64s'; its keys are: %s", what, key, valid.text);
    }
    return ATTN_OK;
}

json_t *json_member(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

bool read_integer(const json_t *value, int64_t *integer)
{
    double number = json_number_value(value);
    if (!json_is_number(value) || number != trunc(number) || fabs(number) >= 0x1p53)
        return false;
    *integer = (int64_t)number;
    return true;
}

attn_status read_tensor_type(const json_t *dtype, const json_t *shape, const char *name,
                             attn_tensor *tensor, attn_error *error)
{
    tensor->dtype =
        json_is_string(dtype) ? dtype_from_name(json_string_value(dtype)) : ATTN_NO_DTYPE;
    if (!tensor->dtype)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s's dtype is %s, but must be f64, f32, f16, bf16, f8_e4m3, f8_e5m2, "
                         "bool, u8, i8, i32 or i64",
                         name, describe_json(dtype).text);
    if (!json_is_array(shape))
        return attn_fail(error, ATTN_INVALID, name, "%s's shape is %s, but must be an array", name,
                         describe_json(shape).text);
    if (json_array_size(shape) > ATTN_MAX_RANK)
        return attn_fail(error, ATTN_INVALID, name, "%s has rank %zu, but the most is %d", name,
                         json_array_size(shape), ATTN_MAX_RANK);
    tensor->rank = (int)json_array_size(shape);
    for (int axis = 0; axis < tensor->rank; axis++) {
        const json_t *size = json_array_get(shape, (size_t)axis);
        if (!read_integer(size, &tensor->shape[axis]) || tensor->shape[axis] < 0)
            return attn_fail(
                error, ATTN_INVALID, name,
                "%s's shape holds %s, but a size must be a positive whole number below 2^53", name,
                describe_json(size).text);
    }
    if (attn_tensor_bytes(tensor) == SIZE_MAX)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s's shape is too large: its size overflows 63 bits", name);
    return ATTN_OK;
}

char *write_quoted(char *text, const char *own)
{
    for (*text++ = '"'; *own; *text++ = *own++)
        if (*own == '"')
            *text++ = '\\';
    return stpcpy(text, "\"");
}

char *write_shape(char *text, const attn_tensor *tensor)
{
    text = stpcpy(text, "\"shape\":[");
    for (int axis = 0; axis < tensor->rank; axis++)
        text += sprintf(text, "%s%" PRId64, axis ? "," : "", tensor->shape[axis]);
    return stpcpy(text, "]");
}

const char *nonfinite_name(double value)
{
    return isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
}

json_t *json_any_number(double value)
{
    return isfinite(value) ? json_real(value) : json_string(nonfinite_name(value));
}

json_t *json_appended(json_t *array, json_t *item)
{
    if (json_array_append_new(array, item) == 0)
        return array;
    json_decref(array);
    return NULL;
}

json_t *json_merged(json_t *object, json_t *members)
{
    if (json_object_update_new(object, members) == 0)
        return object;
    json_decref(object);
    return NULL;
}
