#include "caches.h"

#include "values.h"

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

static attn_status read_cache(json_t *root, attn_cache_geometry *geometry, double *ttl_s,
                              attn_error *error)
{
    static const char *const keys[] = {"layers", "kv_heads", "head_dim", "value_dim",
                                       "dtype",  "ttl_s",    NULL};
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
    *ttl_s = json_number_value(ttl);
    if (ttl && *ttl_s <= 0)
        return attn_fail(error, ATTN_INVALID, "ttl_s",
                         "ttl_s is %s, but must be a positive number, or absent for no expiry",
                         describe_json(ttl).text);
    return ATTN_OK;
}

attn_status decode_cache(struct bytes body, attn_cache_geometry *geometry, double *ttl_s,
                         attn_error *error)
{
    json_t *root;
    TRY(parse_json(body.data, body.size, "the body", &root, error));
    attn_status status = read_cache(root, geometry, ttl_s, error);
    json_decref(root);
    return status;
}

static attn_status read_fork(json_t *root, attn_fork *fork, attn_error *error)
{
    static const char *const keys[] = {"to", "length", "replace", NULL};
    TRY(check_keys(root, keys, "the body", error));
    const json_t *replace = json_member(root, "replace");
    if (replace && !json_is_boolean(replace))
        return attn_fail(error, ATTN_INVALID, "replace", "replace is %s, but must be true or false",
                         describe_json(replace).text);
    fork->replace = json_is_true(replace);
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

struct listing {
    json_t *sequences;
    int64_t layers;
};

static void list_sequence(void *context, int64_t id, const int64_t *lengths)
{
    struct listing *listing = context;
    json_t *array = json_array();
    for (int64_t layer = 0; layer < listing->layers; layer++)
        array = json_appended(array, json_integer(lengths[layer]));
    listing->sequences = json_appended(
        listing->sequences, json_pack("{sI so}", "id", (json_int_t)id, "lengths", array));
}

json_t *encode_cache(const char *name, attn_cache *cache, double ttl_s)
{
    attn_cache_geometry geometry = attn_cache_describe(cache);
    struct listing listing = {json_array(), geometry.layers};
    attn_cache_list(cache, list_sequence, &listing);
    return json_pack("{ss sI sI sI sI ss so sI so}", "name", name, "layers",
                     (json_int_t)geometry.layers, "kv_heads", (json_int_t)geometry.kv_heads,
                     "head_dim", (json_int_t)geometry.head_dim, "value_dim",
                     (json_int_t)geometry.value_dim, "dtype",
                     arithmetic_name(geometry.dtype), "ttl_s",
                     ttl_s ? json_real(ttl_s) : json_null(), "bytes",
                     (json_int_t)attn_cache_bytes(cache), "sequences", listing.sequences);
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
    json_t *metadata = json_pack("{ss ss}", "format", FORMAT, "format_version", FORMAT_VERSION);
    char *start = metadata ? safetensors_seal(buffer + REPLY_HEADER_ROOM, tensors, count, metadata,
                                              REPLY_HEADER_ROOM)
                           : NULL;
    json_decref(metadata);
    return (struct bytes){start, start ? (size_t)(buffer + sequence_file_bytes(data) - start) : 0};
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
