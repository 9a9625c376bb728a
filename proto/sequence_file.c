#include "sequence_file.h"

#include "core/cache/export.h"
#include "values.h"

#include <string.h>

/* Every later release must read what an earlier one wrote: add a version, never change one. */
#define FORMAT "attnd-kv"

static const char *const versions[] = {"1", "2", "3"};

/* In the order of the file: widest elements first. */
static const struct {
    const char *names[2]; /* in version 1, and in the packed ones */
    size_t offset;
} parts[] = {
    {{"lengths", "extents"}, offsetof(attn_sequence_data, lengths)},
    {{"k_scales", NULL}, offsetof(attn_sequence_data, k_scales)},
    {{"v_scales", NULL}, offsetof(attn_sequence_data, v_scales)},
    {{"k", "rows"}, offsetof(attn_sequence_data, k)},
    {{"v", "design"}, offsetof(attn_sequence_data, v)},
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
            tensors[count++] =
                (struct named_tensor){parts[i].names[is_packed(data)], *part(data, i)};
    const char *metadata[] = {"format", FORMAT, "format_version",
                              versions[sequence_data_version(data) - 1], NULL};
    char *start = safetensors_write_header(buffer + REPLY_HEADER_ROOM, tensors, count, metadata,
                                           REPLY_HEADER_ROOM);
    return (struct bytes){start, (size_t)(buffer + sequence_file_bytes(data) - start)};
}

static attn_status read_version(const struct safetensors *file, bool *packed, attn_error *error)
{
    const char *format = json_string_value(safetensors_metadata(file, "format"));
    const json_t *version = safetensors_metadata(file, "format_version");
    if (!format || strcmp(format, FORMAT) != 0)
        return attn_fail(error, ATTN_INVALID, "format",
                         "the file is not an exported sequence: its metadata lacks format " FORMAT);
    for (size_t i = 0; json_is_string(version) && i < COUNT(versions); i++)
        if (strcmp(json_string_value(version), versions[i]) == 0) {
            *packed = i > 0;
            return ATTN_OK;
        }
    return attn_fail(error, ATTN_INVALID, "format_version",
                     "format_version is %s, but this server reads versions 1 to 3",
                     describe_json(version).text);
}

static size_t find_part(const char *name, bool packed)
{
    size_t i = 0;
    while (i < COUNT(parts) &&
           !(parts[i].names[packed] && strcmp(parts[i].names[packed], name) == 0))
        i++;
    return i;
}

/* A later version's tensors are best explained by its version. */
static attn_status check_name(const void *file, const char *name, attn_error *error)
{
    bool packed;
    TRY(read_version(file, &packed, error));
    if (find_part(name, packed) < COUNT(parts))
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, name,
                     "unknown tensor '%.64s'; with this format_version, a sequence has: %s", name,
                     packed ? "extents, rows, design" : "lengths, k, v, k_scales, v_scales");
}

attn_status sequence_file_read(struct bytes file, attn_sequence_data *data, attn_error *error)
{
    struct safetensors opened = {0};
    attn_status status =
        safetensors_open(&opened, file.data, file.size, check_name, &opened, error);
    bool packed = false;
    if (status == ATTN_OK)
        status = read_version(&opened, &packed, error);
    *data = (attn_sequence_data){0};
    for (int i = 0; status == ATTN_OK && i < opened.count; i++)
        *part(data, find_part(opened.tensors[i].name, packed)) = opened.tensors[i].tensor;
    safetensors_close(&opened);
    return status;
}
