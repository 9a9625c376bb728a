#include "caches.h"

#include "core/cache/cache.h"
#include "values.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* Every later release must read what an earlier one wrote: add a version, never change one. */
#define FORMAT         "attnd-kv"
#define FORMAT_VERSION "1"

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

static attn_status read_cache(json_t *root, struct cache_design *design, double *ttl_s,
                              attn_error *error)
{
    static const char *const keys[] = {"layers", "kv_heads", "head_dim", "value_dim",
                                       "dtype",  "ttl_s", "sketch", NULL};
    attn_cache_geometry *geometry = &design->geometry;
    TRY(check_keys(root, keys, "the body", error));
    TRY(read_member(root, "layers", true, &geometry->layers, error));
    TRY(read_member(root, "kv_heads", true, &geometry->kv_heads, error));
    TRY(read_member(root, "head_dim", true, &geometry->head_dim, error));
    geometry->value_dim = geometry->head_dim;
    TRY(read_member(root, "value_dim", false, &geometry->value_dim, error));
    const json_t *dtype = json_member(root, "dtype"), *ttl = json_member(root, "ttl_s");
    geometry->dtype =
        json_is_string(dtype) ? dtype_from_name(json_string_value(dtype)) : ATTN_NO_DTYPE;
    if (!geometry->dtype)
        return attn_fail(error, ATTN_INVALID, "dtype",
                         "dtype is %s, but must be f32, f16, bf16 or int8",
                         describe_json(dtype).text);
    TRY(read_switch(root, "sketch", &design->sketch, error));
    *ttl_s = json_number_value(ttl);
    if (ttl && *ttl_s <= 0)
        return attn_fail(error, ATTN_INVALID, "ttl_s",
                         "ttl_s is %s, but must be a positive number, or absent for no expiry",
                         describe_json(ttl).text);
    return ATTN_OK;
}

attn_status decode_cache(struct bytes body, struct cache_design *design, double *ttl_s,
                         attn_error *error)
{
    json_t *root;
    TRY(parse_json(body.data, body.size, "the body", &root, error));
    attn_status status = read_cache(root, design, ttl_s, error);
    json_decref(root);
    return status;
}

static attn_status read_fork(json_t *root, attn_fork *fork, attn_error *error)
{
    static const char *const keys[] = {"to", "length", "replace", NULL};
    TRY(check_keys(root, keys, "the body", error));
    TRY(read_switch(root, "replace", &fork->replace, error));
    fork->length = -1;
    TRY(read_member(root, "to", true, &fork->to, error));
    return read_member(root, "length", false, &fork->length, error);
}

attn_status decode_fork(struct bytes body, attn_fork *fork, attn_error *error)
{
    json_t *root;
    TRY(parse_json(body.data, body.size, "the body", &root, error));
    attn_status status = read_fork(root, fork, error);
    json_decref(root);
    return status;
}

void print_cache_start(FILE *out, const char *name, const attn_cache *cache, double ttl_s)
{
    attn_cache_geometry geometry = attn_cache_describe(cache);
    fprintf(out,
            "{\"name\":\"%s\",\"layers\":%" PRId64 ",\"kv_heads\":%" PRId64 ",\"head_dim\":%" PRId64
            ",\"value_dim\":%" PRId64 ",\"dtype\":\"%s\",\"sketch\":%s,\"ttl_s\":",
            name, geometry.layers, geometry.kv_heads, geometry.head_dim, geometry.value_dim,
            arithmetic_name(geometry.dtype), cache_design(cache).sketch ? "true" : "false");
    if (ttl_s)
        fprintf(out, ttl_s == trunc(ttl_s) && ttl_s < 1e15 ? "%.1f" : "%.15g", ttl_s);
    else
        fputs("null", out);
    fprintf(out, ",\"bytes\":%" PRId64 ",\"sequences\":[", attn_cache_bytes(cache));
}

void print_sequence(FILE *out, bool first, int64_t id, const int64_t *lengths, int64_t layers)
{
    fprintf(out, "%s{\"id\":%" PRId64 ",\"lengths\":[", first ? "" : ",", id);
    for (int64_t layer = 0; layer < layers; layer++)
        fprintf(out, "%s%" PRId64, layer ? "," : "", lengths[layer]);
    fputs("]}", out);
}

void print_cache_end(FILE *out, int64_t next)
{
    if (next < 0)
        fputs("]}", out);
    else
        fprintf(out, "],\"next\":%" PRId64 "}", next);
}

/* In the order of the file: widest elements first. */
static const struct {
    const char *name;
    size_t offset;
} parts[] = {
    {"lengths", offsetof(attn_sequence_data, lengths)},
    {"k_scales", offsetof(attn_sequence_data, k_scales)},
    {"v_scales", offsetof(attn_sequence_data, v_scales)},
    {"k", offsetof(attn_sequence_data, k)},
    {"v", offsetof(attn_sequence_data, v)},
};

static attn_tensor *part(const attn_sequence_data *data, size_t index)
{
    return (attn_tensor *)((char *)data + parts[index].offset);
}

size_t sequence_file_bytes(const attn_sequence_data *data)
{
    size_t bytes = REPLY_HEADER_ROOM;
    for (size_t i = 0; i < COUNT(parts); i++)
        bytes += attn_tensor_bytes(part(data, i));
    return bytes;
}

void sequence_file_place(attn_sequence_data *data, char *buffer)
{
    buffer += REPLY_HEADER_ROOM;
    for (size_t i = 0; i < COUNT(parts); buffer += attn_tensor_bytes(part(data, i++)))
        part(data, i)->data = buffer;
}

struct bytes sequence_file_finish(const attn_sequence_data *data, char *buffer)
{
    struct named_tensor tensors[COUNT(parts)];
    int count = 0;
    for (size_t i = 0; i < COUNT(parts); i++)
        if (part(data, i)->dtype)
            tensors[count++] = (struct named_tensor){parts[i].name, *part(data, i)};
    const char *metadata[] = {"format", FORMAT, "format_version", FORMAT_VERSION, NULL};
    char *start =
        safetensors_seal(buffer + REPLY_HEADER_ROOM, tensors, count, metadata, REPLY_HEADER_ROOM);
    return (struct bytes){start, (size_t)(buffer + sequence_file_bytes(data) - start)};
}

static attn_status check_format(const struct safetensors *file, attn_error *error)
{
    const char *format = json_string_value(safetensors_metadata(file, "format"));
    const json_t *version = safetensors_metadata(file, "format_version");
    if (!format || strcmp(format, FORMAT) != 0)
        return attn_fail(error, ATTN_INVALID, "format",
                         "the file is not an exported sequence: its metadata lacks format " FORMAT);
    if (!json_is_string(version) || strcmp(json_string_value(version), FORMAT_VERSION) != 0)
        return attn_fail(error, ATTN_INVALID, "format_version",
                         "format_version is %s, but this server reads version " FORMAT_VERSION,
                         describe_json(version).text);
    return ATTN_OK;
}

static size_t find_part(const char *name)
{
    size_t i = 0;
    while (i < COUNT(parts) && strcmp(parts[i].name, name) != 0)
        i++;
    return i;
}

/* A later version's tensors are best explained by its version. */
static attn_status check_name(const void *file, const char *name, attn_error *error)
{
    if (find_part(name) < COUNT(parts))
        return ATTN_OK;
    TRY(check_format(file, error));
    return attn_fail(error, ATTN_INVALID, name,
                     "unknown tensor '%.64s'; a sequence has: lengths, k, v, k_scales, v_scales",
                     name);
}

attn_status sequence_file_read(struct bytes file, attn_sequence_data *data, attn_error *error)
{
    struct safetensors opened = {0};
    attn_status status =
        safetensors_open(&opened, file.data, file.size, check_name, &opened, error);
    if (status == ATTN_OK)
        status = check_format(&opened, error);
    *data = (attn_sequence_data){0};
    for (int i = 0; status == ATTN_OK && i < opened.count; i++)
        *part(data, find_part(opened.tensors[i].name)) = opened.tensors[i].tensor;
    safetensors_close(&opened);
    return status;
}
