/* Small values that several encodings share: dtypes, shapes, numbers, and their names in errors. */
#ifndef PROTO_VALUES_H
#define PROTO_VALUES_H

#include "core/base/names.h"

#include <jansson.h>

/* What the name of a cache or a model may hold, with no need of escaping. */
#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-"

/* A JSON value in a few words, for an error message. */
struct description {
    char text[72];
};

struct description describe_json(const json_t *value);

/* Parses JSON text in which every number becomes a double. `what` names the text in errors. */
attn_status parse_json(const char *text, size_t size, const char *what, json_t **value,
                       attn_error *error);

/* Fails on a member of `object` that is not among `keys`, which end with NULL. */
attn_status check_keys(json_t *object, const char *const keys[], const char *what,
                       attn_error *error);

/* NULL if the member is absent or null, or `object` is none. */
json_t *json_member(const json_t *object, const char *key);

/* False unless `value` is a whole number that a double holds exactly. */
bool read_integer(const json_t *value, int64_t *integer);

/* Fills a tensor's dtype, rank and shape, and checks that its size does not overflow. */
attn_status read_tensor_type(const json_t *dtype, const json_t *shape, const char *name,
                             attn_tensor *tensor, attn_error *error);

/* Writes the server's own text as a JSON string, and returns its end. Only quotes need escaping. */
char *write_quoted(char *text, const char *own);

/* Writes the member `"shape":[...]`, and returns its end. */
char *write_shape(char *text, const attn_tensor *tensor);

/* Returns the array with `item` added. On failure, or if either is NULL, releases both: NULL. */
json_t *json_appended(json_t *array, json_t *item);

/* The same for an object, and the members of another. */
json_t *json_merged(json_t *object, json_t *members);

/* "NaN", "Infinity" or "-Infinity". */
const char *nonfinite_name(double value);

/* A JSON number, or one of those strings. */
json_t *json_any_number(double value);

#endif
