#include "safetensors.h"

#include "values.h"

#include <assert.h>
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH_BYTES = 8 };

bool safetensors_detect(const char *start, size_t size)
{
    return size >= LENGTH_BYTES && memcmp(start + 4, "\0\0\0\0", 4) == 0;
}

size_t safetensors_data_offset(const char *start)
{
    uint32_t length;
    memcpy(&length, start, sizeof length);
    return LENGTH_BYTES + (size_t)length;
}

static attn_status read_entry(const char *name, const json_t *entry, char *data, size_t size,
                              attn_tensor *tensor, attn_error *error)
{
    *tensor = (attn_tensor){0};
    TRY(read_tensor_type(json_object_get(entry, "dtype"), json_object_get(entry, "shape"), name,
                         tensor, error));
    const json_t *offsets = json_object_get(entry, "data_offsets");
    int64_t begin, end;
    if (json_array_size(offsets) != 2 || !read_integer(json_array_get(offsets, 0), &begin) ||
        !read_integer(json_array_get(offsets, 1), &end) || begin < 0 || end < begin)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s's data_offsets must be [begin, end], in order", name);
    if ((size_t)(end - begin) != attn_tensor_bytes(tensor))
        return attn_fail(error, ATTN_INVALID, name,
                         "%s's data_offsets span %" PRId64
                         " bytes, but its dtype and shape need %zu",
                         name, end - begin, attn_tensor_bytes(tensor));
    if ((size_t)end > size)
        return attn_fail(error, ATTN_INVALID, name,
                         "%s ends at byte %" PRId64
                         ", but the data has only %zu: the file is cut short "
                         "(curl needs --data-binary, not -d)",
                         name, end, size);
    tensor->data = data + begin;
    return ATTN_OK;
}

static int by_place(const void *left, const void *right)
{
    const attn_tensor *a = &((const struct named_tensor *)left)->tensor;
    const attn_tensor *b = &((const struct named_tensor *)right)->tensor;
    if (a->data != b->data)
        return a->data < b->data ? -1 : 1;
    return (attn_tensor_bytes(a) > 0) - (attn_tensor_bytes(b) > 0);
}

/* The format allows no holes, overlaps or trailing bytes. */
static attn_status check_coverage(struct safetensors *file, const char *data, size_t size,
                                  attn_error *error)
{
    qsort(file->tensors, (size_t)file->count, sizeof *file->tensors, by_place);
    size_t covered = 0;
    for (const struct named_tensor *each = file->tensors; each < file->tensors + file->count;
         each++) {
        size_t begin = (size_t)((char *)each->tensor.data - data);
        if (begin != covered)
            return attn_fail(error, ATTN_INVALID, each->name,
                             "%s begins at byte %zu, but must begin at %zu: tensors may not "
                             "overlap or leave holes",
                             each->name, begin, covered);
        covered += attn_tensor_bytes(&each->tensor);
    }
    if (covered != size)
        return attn_fail(error, ATTN_INVALID, NULL,
                         "the file has %zu trailing bytes after its last tensor", size - covered);
    return ATTN_OK;
}

static attn_status read_header(struct safetensors *file, const char *bytes, size_t size,
                               attn_error *error)
{
    if (!safetensors_detect(bytes, size))
        return attn_fail(error, ATTN_INVALID, NULL, "the body is not a safetensors file");
    size_t length = safetensors_data_offset(bytes) - LENGTH_BYTES;
    if (length > size - LENGTH_BYTES)
        return attn_fail(error, ATTN_INVALID, NULL,
                         "the safetensors header claims %zu bytes, but only %zu follow", length,
                         size - LENGTH_BYTES);
    if (length > SAFETENSORS_MAX_HEADER)
        return attn_fail(error, ATTN_TOO_LARGE, NULL,
                         "the safetensors header has %zu bytes, but the most is %d", length,
                         SAFETENSORS_MAX_HEADER);
    TRY(parse_json(bytes + LENGTH_BYTES, length, "the safetensors header", &file->header, error));
    if (!json_is_object(file->header))
        return attn_fail(error, ATTN_INVALID, NULL,
                         "the safetensors header is %s, but must be an object",
                         describe_json(file->header).text);
    return ATTN_OK;
}

attn_status safetensors_open(struct safetensors *file, char *bytes, size_t size, name_check *check,
                             const void *context, attn_error *error)
{
    file->header = NULL;
    file->count = 0;
    TRY(read_header(file, bytes, size, error));
    size_t offset = safetensors_data_offset(bytes);
    const char *name;
    json_t *entry;
    json_object_foreach (file->header, name, entry) {
        if (strcmp(name, "__metadata__") == 0)
            continue;
        TRY(check(context, name, error));
        assert(file->count < SAFETENSORS_MAX_TENSORS); /* names are vetted and unique */
        struct named_tensor *next = &file->tensors[file->count++];
        next->name = name;
        TRY(read_entry(name, entry, bytes + offset, size - offset, &next->tensor, error));
    }
    return check_coverage(file, bytes + offset, size - offset, error);
}

void safetensors_close(struct safetensors *file)
{
    json_decref(file->header);
}

const json_t *safetensors_metadata(const struct safetensors *file, const char *key)
{
    return json_object_get(json_object_get(file->header, "__metadata__"), key);
}

/* Names and dtypes are the server's own, so they need no escaping. */
static char *write_entry(char *text, const struct named_tensor *named, size_t begin)
{
    text = stpcpy(stpcpy(stpcpy(text, ",\""), named->name), "\":{\"dtype\":\"");
    for (const char *name = attn_dtype_name(named->tensor.dtype); *name; name++)
        *text++ = (char)toupper(*name);
    text = write_shape(stpcpy(text, "\","), &named->tensor);
    return text + sprintf(text, ",\"data_offsets\":[%zu,%zu]}", begin,
                          begin + attn_tensor_bytes(&named->tensor));
}

char *safetensors_write_header(char *data, const struct named_tensor *tensors, int count,
                               const char *const metadata[], size_t room)
{
    char *text = data - room, *end = stpcpy(text, "{\"__metadata__\":{");
    for (size_t i = 0; metadata[i]; i++)
        end = write_quoted(stpcpy(end, i % 2 ? ":" : i ? "," : ""), metadata[i]);
    *end++ = '}';
    for (int i = 0; i < count; i++)
        end = write_entry(end, &tensors[i], (size_t)((char *)tensors[i].tensor.data - data));
    size_t size = (size_t)(stpcpy(end, "}") - text);

    /* Spaces pad the header, so that the tensors are aligned in the reader's memory too. */
    size_t total = (size_t)round_up((int64_t)size + LENGTH_BYTES, CACHE_LINE);
    assert(total <= room);
    uint64_t length = total - LENGTH_BYTES;
    memmove(data - length, text, size);
    memset(data - length + size, ' ', length - size);
    return memcpy(data - total, &length, LENGTH_BYTES);
}
