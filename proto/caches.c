#include "caches.h"

#include "report.h"
#include "values.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Leaves `*integer` alone if the member is absent and not required. */
static attn_status read_member(const json_t *object, const char *key, bool required,
                               int64_t *integer, attn_error *error)
{
    const json_t *value = json_member(object, key);
    if ((!value && !required) || (read_integer(value, integer) && *integer >= 0))
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, key, "%s is %s, but must be a whole number, not negative",
                     key, describe_json(value).text);
}

static attn_status read_switch(const json_t *object, const char *key, bool *flag, attn_error *error)
{
    const json_t *value = json_member(object, key);
    *flag = json_is_true(value);
    if (!value || json_is_boolean(value))
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, key, "%s is %s, but must be true or false", key,
                     describe_json(value).text);
}

static attn_status read_text(const json_t *object, const char *key, const char **text,
                             attn_error *error)
{
    const json_t *value = json_member(object, key);
    *text = json_string_value(value);
    if (!value || *text)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, key, "%s is %s, but must be a string", key,
                     describe_json(value).text);
}

static attn_status read_ttl(const json_t *object, const char *key, double *ttl_s, attn_error *error)
{
    const json_t *ttl = json_member(object, key);
    *ttl_s = json_number_value(ttl);
    if (!ttl || *ttl_s > 0)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, key,
                     "%s is %s, but must be a positive number, or absent for no expiry", key,
                     describe_json(ttl).text);
}

/* The fields of a cache as the core takes them: keys and values by turns. */
struct cache_fields {
    const char *pairs[32], **next;
    char layers[24], sizes[DIMENSIONS][MOST_LAYERS * 18];
};

static void add_field(struct cache_fields *fields, const char *key, const char *text)
{
    *fields->next++ = key;
    *fields->next++ = text;
}

/* A whole number, or a list of them with one for each layer. */
static attn_status read_sizes(const json_t *root, enum dimension dimension, int64_t layers,
                              struct cache_fields *fields, attn_error *error)
{
    const char *key = dimension_names[dimension];
    const json_t *value = json_member(root, key);
    size_t count = json_is_array(value) ? json_array_size(value) : 1;
    char *text = fields->sizes[dimension];
    if (!value && dimension >= SIZE_VALUE_DIM)
        return ATTN_OK;
    if (json_is_array(value) && ((int64_t)count != layers || count > MOST_LAYERS))
        return attn_fail(error, ATTN_INVALID, key,
                         "%s lists %zu sizes, but layers is %" PRId64 " (of at most %d)", key,
                         count, layers, MOST_LAYERS);
    *text = '\0';
    add_field(fields, key, text);
    for (size_t i = 0; i < count; i++) {
        const json_t *entry = json_is_array(value) ? json_array_get(value, i) : value;
        int64_t size;
        if (dimension == SIZE_WINDOW && json_is_null(entry))
            text += sprintf(text, "%snull", i ? "," : "");
        else if (read_integer(entry, &size) && size >= 0)
            text += sprintf(text, "%s%" PRId64, i ? "," : "", size);
        else
            return attn_fail(
                error, ATTN_INVALID, key,
                "%s is %s, but must be a whole number, not negative, or a list of them", key,
                describe_json(entry).text);
    }
    return ATTN_OK;
}

static attn_status read_cache(json_t *root, struct cache_fields *fields,
                              struct cache_request *request, attn_error *error)
{
    static const char *const keys[] = {
        "layers", "kv_heads",       "head_dim", "value_dim",   "dtype",          "ttl_s", "window",
        "model",  "sequence_ttl_s", "sketch",   "center_keys", "value_from_key", NULL};
    int64_t layers;
    const char *model;
    fields->next = fields->pairs;
    TRY(check_keys(root, keys, "the body", error));
    TRY(read_member(root, "layers", true, &layers, error));
    sprintf(fields->layers, "%" PRId64, layers);
    add_field(fields, "layers", fields->layers);
    for (enum dimension dimension = 0; dimension < DIMENSIONS; dimension++)
        TRY(read_sizes(root, dimension, layers, fields, error));
    const json_t *dtype = json_member(root, "dtype");
    if (!json_is_string(dtype))
        return attn_fail(error, ATTN_INVALID, "dtype",
                         "dtype is %s, but must be f32, f16, bf16, int8 or int4",
                         describe_json(dtype).text);
    add_field(fields, "dtype", json_string_value(dtype));
    TRY(read_text(root, "model", &model, error));
    add_field(fields, "model", model ? model : "");
    for (const char *const *key = keys + COUNT(keys) - 4; *key; key++) {
        bool set;
        TRY(read_switch(root, *key, &set, error));
        if (json_member(root, *key))
            add_field(fields, *key, set ? "true" : "false");
    }
    add_field(fields, NULL, NULL);
    TRY(read_ttl(root, "ttl_s", &request->ttl_s, error));
    TRY(read_ttl(root, "sequence_ttl_s", &request->sequence_ttl_s, error));
    return cache_config_read(fields->pairs, &request->config, &(double){0}, error);
}

attn_status decode_cache(json_t *root, struct cache_request *request, attn_error *error)
{
    struct cache_fields *fields = malloc(sizeof *fields);
    attn_status status = fields ? read_cache(root, fields, request, error) : out_of_memory(error);
    free(fields);
    return status;
}

attn_status decode_prompt(json_t *root, struct prompt *prompt, bool *replace, struct call *owner,
                          attn_error *error)
{
    const char *const keys[] = {"tokens", "salt", replace ? "replace" : NULL, NULL};
    TRY(check_keys(root, keys, "the body", error));
    TRY(replace ? read_switch(root, "replace", replace, error) : ATTN_OK);
    const char *salt;
    TRY(read_text(root, "salt", &salt, error));
    const json_t *list = json_member(root, "tokens");
    if (!json_is_array(list))
        return attn_fail(error, ATTN_INVALID, "tokens",
                         "tokens is %s, but must be a list of whole numbers",
                         describe_json(list).text);
    if (json_array_size(list) == 1 &&
        json_is_array(json_array_get(list, 0))) /* a tokenizer's batch of one */
        list = json_array_get(list, 0);
    size_t count = json_array_size(list), salt_bytes = salt ? strlen(salt) + 1 : 0;
    int64_t *tokens = malloc(count * sizeof *tokens + salt_bytes + 1);
    if (!tokens)
        return out_of_memory(error);
    owner->owned[owner->owned_count++] = tokens;
    *prompt = (struct prompt){tokens, (int64_t)count,
                              salt ? memcpy(tokens + count, salt, salt_bytes) : NULL};
    for (size_t i = 0; i < count; i++) /* two larger numbers could be read as the same */
        if (!read_integer(json_array_get(list, i), &tokens[i]) || llabs(tokens[i]) >= INT64_C(1)
                                                                                          << 53)
            return attn_fail(error, ATTN_INVALID, "tokens",
                             "tokens[%zu] is %s, but must be a whole number below 2^53", i,
                             describe_json(json_array_get(list, i)).text);
    return ATTN_OK;
}

attn_status decode_fork(json_t *root, attn_fork *fork, attn_error *error)
{
    static const char *const keys[] = {"to", "length", "replace", NULL};
    TRY(check_keys(root, keys, "the body", error));
    TRY(read_switch(root, "replace", &fork->replace, error));
    fork->length = -1;
    TRY(read_member(root, "to", true, &fork->to, error));
    return read_member(root, "length", false, &fork->length, error);
}

attn_status decode_save(json_t *root, bool *replace, attn_error *error)
{
    TRY(root ? check_keys(root, (const char *[]){"replace", NULL}, "the body", error) : ATTN_OK);
    return read_switch(root, "replace", replace, error);
}

attn_status decode_sequence_id(const char *text, const char *field, int64_t *id, attn_error *error)
{
    enum { MOST_DIGITS = 128 }; /* past which a router may have cut the text */
    *id = strtoll(text, NULL, 10);
    if (*text && !text[strspn(text, "0123456789")] && strlen(text) <= MOST_DIGITS)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, field,
                     "%s is '%.64s', but a sequence id must be a whole number, not negative, of at "
                     "most %d digits",
                     field, text, MOST_DIGITS);
}

static void print_sizes(FILE *out, const struct cache_config *config, enum dimension dimension)
{
    bool uniform = cache_config_is_uniform(config, dimension);
    fprintf(out, ",\"%s\":%s", dimension_names[dimension], uniform ? "" : "[");
    for (int64_t layer = 0; layer < (uniform ? 1 : config->layers); layer++) {
        int64_t size = config->sizes[layer][dimension];
        fputs(layer ? "," : "", out);
        if (size == NO_WINDOW)
            fputs("null", out);
        else
            fprintf(out, "%" PRId64, size);
    }
    fputs(uniform ? "" : "]", out);
}

/* Takes the value. jansson escapes text, and prints numbers alike in any locale. */
static bool print_member(FILE *out, const char *key, json_t *value)
{
    fprintf(out, ",\"%s\":", key);
    bool printed = json_is_null(value)
                       ? fputs("null", out) >= 0
                       : json_dumpf(value, out, REPORT_FORMAT | JSON_ENCODE_ANY) == 0;
    json_decref(value);
    return printed;
}

/* In whole milliseconds, so that no locale has a say. */
static void print_idle_time(FILE *out, int64_t used_ns)
{
    int64_t ms = max64(now_ns() - used_ns, 0) / 1000000;
    fprintf(out, ",\"idle_s\":%" PRId64 ".%03d", ms / 1000, (int)(ms % 1000));
}

bool print_cache_start(FILE *out, const char *name, const attn_cache *cache, double ttl_s,
                       int64_t used_ns)
{
    const struct cache_config *config = cache->config;
    fprintf(out, "{\"name\":\"%s\",\"layers\":%" PRId64, name, config->layers);
    for (enum dimension dimension = 0; dimension < DIMENSIONS; dimension++)
        print_sizes(out, config, dimension);
    fprintf(out, ",\"dtype\":\"%s\",\"center_keys\":%s,\"sketch\":%s,\"value_from_key\":%s",
            arithmetic_name(config->format->dtype), config->center_keys ? "true" : "false",
            config->sketch ? "true" : "false", config->value_from_key ? "true" : "false");
    double sequence_ttl_s = cache->sequence_ttl_s;
    bool printed = print_member(out, "model",
                                *config->model ? json_client_text(config->model) : json_null()) &&
                   print_member(out, "ttl_s", ttl_s ? json_real(ttl_s) : json_null()) &&
                   print_member(out, "sequence_ttl_s",
                                sequence_ttl_s ? json_real(sequence_ttl_s) : json_null());
    print_idle_time(out, used_ns);
    fprintf(out, ",\"total_bytes\":%" PRId64, cache_total_bytes(cache));
    fprintf(out, ",\"bytes\":%" PRId64 ",\"sequences\":[", attn_cache_bytes(cache));
    return printed;
}

void print_sequence(FILE *out, bool first, int64_t id, const int64_t *lengths, int64_t layers,
                    struct sequence_usage usage)
{
    fprintf(out, "%s{\"id\":%" PRId64 ",\"lengths\":[", first ? "" : ",", id);
    for (int64_t layer = 0; layer < layers; layer++)
        fprintf(out, "%s%" PRId64, layer ? "," : "", lengths[layer]);
    fprintf(out, "],\"bytes\":%" PRId64, usage.bytes);
    print_idle_time(out, usage.used_ns);
    fputc('}', out);
}

void print_cache_end(FILE *out, int64_t next)
{
    if (next < 0)
        fputs("]}", out);
    else
        fprintf(out, "],\"next\":%" PRId64 "}", next);
}
