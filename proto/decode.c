#include "decode.h"

#include "json_heap.h"
#include "json_tensor.h"
#include "safetensors.h"
#include "v2.h"
#include "values.h"

#include <stdlib.h>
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
            TRY(json_is_null(value) ? ATTN_OK : call_set_options(call, value, name, error));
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

static attn_status decode_json(struct call *call, struct bytes body, attn_error *error)
{
    json_t *root;
    const char *what = strchr("{[ \t\r\n\xef", body.data[0])
                           ? "the body, which is not safetensors,"
                           : "the body, which is not safetensors (curl sends those whole only with "
                             "--data-binary @FILE),";
    TRY(parse_json(body.data, body.size, what, &root, error));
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
    const char *name;
    json_t *value;
    json_object_foreach (json_object_get(file->header, "__metadata__"), name, value)
        call_note_metadata(call, name, value);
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
    attn_status status = call_set_options(call, options, "options", error);
    json_decref(options);
    return status;
}

static attn_status decode_safetensors(struct call *call, struct bytes body, attn_error *error)
{
    struct safetensors file;
    attn_status status = safetensors_open(&file, body.data, body.size, check_name, call, error);
    if (status == ATTN_OK)
        status = read_file(call, &file, error);
    safetensors_close(&file);
    return status;
}

struct framing framing_detect(struct bytes start)
{
    if (safetensors_detect(start.data, start.size))
        return (struct framing){ENCODING_SAFETENSORS, safetensors_data_offset(start.data)};
    return (struct framing){ENCODING_JSON, ALL_TEXT};
}

attn_status framing_refuse_foreign(struct bytes start, attn_error *error)
{
    static const char *const formats[][2] = {
        {"\x93NUMPY", "a .npy file"},
        {"PK\3\4", "a zip archive, such as a .npz or .pt file"},
        {"\x80\2", "a pickle, such as an old .pt file"},
        {"\x80\4", "a pickle"},
        {"\x80\5", "a pickle"},
        {"\x1f\x8b", "compressed with gzip"},
        {"\x28\xb5\x2f\xfd", "compressed with zstd"},
        {"--", "a multipart form (curl needs --data-binary @FILE, not -F)"},
    };
    if (start.size <= 8 || (safetensors_detect(start.data, start.size) && start.data[8] == '{'))
        return ATTN_OK;
    for (size_t i = 0; i < COUNT(formats); i++)
        if (strncmp(start.data, formats[i][0], strlen(formats[i][0])) == 0)
            return attn_fail(error, ATTN_INVALID, NULL,
                             "the body is %s, but must be one safetensors file, or JSON",
                             formats[i][1]);
    return ATTN_OK;
}

attn_status framing_of_v2(struct framing *framing, const char *length, attn_error *error)
{
    *framing = (struct framing){ENCODING_V2, length ? strtoull(length, NULL, 10) : ALL_TEXT};
    if (!length || (!length[strspn(length, "0123456789 ")] && framing->text_size &&
                    framing->text_size != ALL_TEXT))
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, NULL,
                     V2_LENGTH_HEADER " is '%.32s', but must be the size of the body's JSON part",
                     length);
}

static struct bytes text_of(struct framing framing, struct bytes body)
{
    return (struct bytes){body.data, framing.text_size < body.size ? framing.text_size : body.size};
}

static attn_status decode_v2(struct call *call, struct framing framing, struct bytes body,
                             attn_error *error)
{
    if (framing.text_size != ALL_TEXT && framing.text_size > body.size)
        return attn_fail(error, ATTN_INVALID, NULL,
                         V2_LENGTH_HEADER " is %zu, but the body has only %zu bytes",
                         framing.text_size, body.size);
    struct bytes text = text_of(framing, body);
    return v2_decode(call, text, (struct bytes){body.data + text.size, body.size - text.size},
                     error);
}

attn_status call_decode(struct call *call, struct framing framing, struct bytes body,
                        attn_error *error)
{
    call->encoding = framing.encoding;
    if (body.size == 0)
        return attn_fail(error, ATTN_INVALID, NULL, "the body is empty, but must hold tensors");
    if (framing.encoding == ENCODING_V2)
        return decode_v2(call, framing, body, error);
    return (framing.encoding == ENCODING_JSON ? decode_json : decode_safetensors)(call, body,
                                                                                  error);
}

double decode_bound(struct framing framing, struct bytes body)
{
    struct bytes text = text_of(framing, body);
    if (framing.encoding != ENCODING_SAFETENSORS)
        return json_heap_bound(text.data, text.size);
    /* The options in its header are parsed a second time. */
    return 2 *
           json_heap_bound(text.data, (size_t)min64((int64_t)text.size, SAFETENSORS_MAX_HEADER));
}
