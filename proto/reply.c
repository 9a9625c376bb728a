#include "reply.h"

#include "json_tensor.h"

#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    size_t offset;
} output_fields[] = {
    {"output", offsetof(attn_outputs, output)},
    {"lse", offsetof(attn_outputs, lse)},
    {"block_mask", offsetof(attn_outputs, block_mask)},
};

static size_t tensor_bytes(const struct reply *reply)
{
    size_t bytes = 0;
    for (int i = 0; i < reply->count; i++)
        bytes += attn_tensor_bytes(&reply->tensors[i].tensor);
    return bytes;
}

size_t reply_plan(struct reply *reply, const attn_outputs *outputs, enum encoding encoding,
                  bool base64)
{
    *reply = (struct reply){.encoding = encoding, .base64 = base64};
    size_t text = 0;
    /* Widest elements first, which keeps each tensor aligned without padding. */
    for (size_t size = 8; size; size /= 2)
        for (size_t i = 0; i < COUNT(output_fields); i++) {
            const attn_tensor *tensor =
                (const void *)((const char *)outputs + output_fields[i].offset);
            if (attn_dtype_size(tensor->dtype) != size)
                continue;
            if (attn_tensor_bytes(tensor) > SIZE_MAX >> 8)
                return SIZE_MAX;
            reply->tensors[reply->count++] = (struct named_tensor){output_fields[i].name, *tensor};
            text += json_data_bound(tensor, base64);
        }
    return REPLY_HEADER_ROOM + tensor_bytes(reply) +
           (encoding == ENCODING_JSON ? text + REPLY_HEADER_ROOM : 0);
}

void reply_place(struct reply *reply, attn_outputs *outputs, char *buffer)
{
    char *next = buffer + REPLY_HEADER_ROOM;
    for (struct named_tensor *each = reply->tensors; each < reply->tensors + reply->count; each++) {
        each->tensor.data = next;
        next += attn_tensor_bytes(&each->tensor);
        for (size_t i = 0; i < COUNT(output_fields); i++)
            if (each->name == output_fields[i].name)
                memcpy((char *)outputs + output_fields[i].offset, &each->tensor,
                       sizeof each->tensor);
    }
}

static struct bytes finish_json(const struct reply *reply, char *start, const char *metrics)
{
    char *text = stpcpy(start, "{");
    for (const struct named_tensor *each = reply->tensors; each < reply->tensors + reply->count;
         each++) {
        text += sprintf(text, "\"%s\":{\"dtype\":\"%s\",", each->name,
                        attn_dtype_name(each->tensor.dtype));
        text = stpcpy(json_data_write(text, &each->tensor, reply->base64), "},");
    }
    text += sprintf(text, "\"metrics\":%s}\n", metrics);
    return (struct bytes){start, (size_t)(text - start)};
}

struct bytes reply_finish(const struct reply *reply, char *buffer, const char *metrics)
{
    char *end = buffer + REPLY_HEADER_ROOM + tensor_bytes(reply);
    if (reply->encoding == ENCODING_JSON)
        return finish_json(reply, end, metrics);
    json_t *metadata = json_pack("{ss}", "metrics", metrics);
    char *start = metadata ? safetensors_seal(buffer + REPLY_HEADER_ROOM, reply->tensors,
                                              reply->count, metadata, REPLY_HEADER_ROOM)
                           : NULL;
    json_decref(metadata);
    return (struct bytes){start, start ? (size_t)(end - start) : 0};
}

struct bytes close_text(FILE *stream, const struct bytes *text)
{
    bool whole = !ferror(stream);
    if (fclose(stream) == 0 && whole)
        return *text;
    free(text->data);
    return (struct bytes){0};
}
