#include "decode.h"

#include "json_heap.h"
#include "json_tensor.h"
#include "safetensors.h"
#include "values.h"

#include <string.h>

_Static_assert((int)MAX_CALL_TENSORS <= (int)SAFETENSORS_MAX_TENSORS,
               "a file must hold a whole call");

static attn_status read_members(struct call *call, json_t *root, attn_error *error)
{
    if (!json_is_object(root))
        return attn_fail(error, ATTN_INVALID, NULL,
                         "the body is %s, but must be an object of named tensors",
                         describe_json(root).text);
    const char *name;
    json_t *value;
    json_object_foreach (root, name, value) {
        if (strcmp(name, "options") == 0) {
            TRY(json_is_null(value) ? ATTN_OK : call_set_options(call, value, error));
            continue;
        }
        const struct tensor_field *field = call_find_tensor(call, name, error);
        if (!field)
            return error->status;
        if (!json_is_null(value))
            TRY(json_tensor_read(call, field, value, error));
    }
    return ATTN_OK;
}

static attn_status decode_json(struct call *call, const char *body, size_t size, attn_error *error)
{
    json_t *root;
    TRY(parse_json(body, size, "the body, which is not safetensors,", &root, error));
    attn_status status = read_members(call, root, error);
    json_decref(root);
    return status;
}

static attn_status check_name(const void *call, const char *name, attn_error *error)
{
    return call_find_tensor(call, name, error) ? ATTN_OK : error->status;
}

static attn_status read_file(struct call *call, const struct safetensors *file, attn_error *error)
{
    for (int i = 0; i < file->count; i++)
        *call_tensor(call, call_find_tensor(call, file->tensors[i].name, error)) =
            file->tensors[i].tensor;
    const json_t *text = safetensors_metadata(file, "options");
    if (!text)
        return ATTN_OK;
    if (!json_is_string(text))
        return attn_fail(error, ATTN_INVALID, "options",
                         "__metadata__.options is %s, but must be a JSON object in a string",
                         describe_json(text).text);
    json_t *options;
    TRY(parse_json(json_string_value(text), json_string_length(text), "__metadata__.options",
                   &options, error));
    attn_status status = call_set_options(call, options, error);
    json_decref(options);
    return status;
}

static attn_status decode_safetensors(struct call *call, char *body, size_t size, attn_error *error)
{
    struct safetensors file;
    attn_status status = safetensors_open(&file, body, size, check_name, call, error);
    if (status == ATTN_OK)
        status = read_file(call, &file, error);
    safetensors_close(&file);
    return status;
}

attn_status call_decode(struct call *call, char *body, size_t size, attn_error *error)
{
    if (size == 0)
        return attn_fail(error, ATTN_INVALID, NULL,
                         "the body is empty, but must be JSON or safetensors");
    call->encoding = safetensors_detect(body, size) ? ENCODING_SAFETENSORS : ENCODING_JSON;
    return call->encoding == ENCODING_JSON ? decode_json(call, body, size, error)
                                           : decode_safetensors(call, body, size, error);
}

double decode_bound(const char *body, size_t size)
{
    if (!safetensors_detect(body, size))
        return json_heap_bound(body, size);
    /* The options in its header are parsed a second time. */
    return 2 * json_heap_bound(
                   body, (size_t)min64((int64_t)size, min64((int64_t)safetensors_data_offset(body),
                                                            SAFETENSORS_MAX_HEADER)));
}
