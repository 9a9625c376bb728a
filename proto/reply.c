#include "reply.h"

#include "json_tensor.h"
#include "v2.h"

#include <stdlib.h>
#include <string.h>

static void add(struct reply *reply, const attn_outputs *outputs, const struct output_field *field,
                enum output_form form)
{
    const attn_tensor *tensor = output_tensor(outputs, field);
    if (!tensor->dtype)
        return;
    reply->tensors[reply->count] = (struct named_tensor){field->name, *tensor};
    reply->fields[reply->count] = field;
    reply->forms[reply->count++] = form;
}

static void list_tensors(struct reply *reply, const attn_outputs *outputs)
{
    if (reply->encoding == ENCODING_V2) {
        for (size_t i = 0; i < MAX_CALL_OUTPUTS; i++)
            add(reply, outputs, reply->call->v2.outputs[i].field, reply->call->v2.outputs[i].form);
        return;
    }
    /* Widest elements first, which keeps each tensor aligned without padding. */
    for (size_t size = 8; size; size /= 2)
        for (const struct output_field *field = output_fields; field->name; field++)
            if (attn_dtype_size(output_tensor(outputs, field)->dtype) == size)
                add(reply, outputs, field, reply->encoding == ENCODING_JSON ? FORM_TEXT : FORM_RAW);
}

size_t reply_plan(struct reply *reply, const struct call *call, struct control *control,
                  enum encoding encoding, const attn_outputs *outputs)
{
    *reply = (struct reply){.call = call, .control = control, .encoding = encoding};
    list_tensors(reply, outputs);
    size_t text = REPLY_HEADER_ROOM + (call->v2.id ? strlen(call->v2.id) : 0), data = 0;
    for (int i = 0; i < reply->count; i++) {
        const attn_tensor *tensor = &reply->tensors[i].tensor;
        size_t bytes = attn_tensor_bytes(tensor);
        if (bytes > SIZE_MAX >> 8)
            return SIZE_MAX;
        data += bytes;
        reply->raw_size += reply->forms[i] == FORM_RAW ? bytes : 0;
        if (reply->forms[i] == FORM_TEXT)
            text += json_data_bound(tensor, encoding == ENCODING_JSON && call->base64);
    }
    reply->room = (size_t)round_up((int64_t)text, CACHE_LINE);
    return reply->room + data;
}

void reply_place(struct reply *reply, attn_outputs *outputs, char *buffer)
{
    char *raw = buffer + reply->room, *other = raw + reply->raw_size;
    for (int i = 0; i < reply->count; i++) {
        struct named_tensor *each = &reply->tensors[i];
        char **next = reply->forms[i] == FORM_RAW ? &raw : &other;
        each->tensor.data = *next;
        *next += attn_tensor_bytes(&each->tensor);
        *output_tensor(outputs, reply->fields[i]) = each->tensor;
    }
}

static char *write_json(char *text, const struct reply *reply, const char *metrics)
{
    text = stpcpy(text, "{");
    for (const struct named_tensor *each = reply->tensors; each < reply->tensors + reply->count;
         each++) {
        text += sprintf(text, "\"%s\":{\"dtype\":\"%s\",", each->name,
                        attn_dtype_name(each->tensor.dtype));
        text =
            stpcpy(json_data_write(text, &each->tensor, reply->call->base64, reply->control), "},");
    }
    return text + sprintf(text, "\"metrics\":%s}\n", metrics);
}

struct bytes reply_finish(const struct reply *reply, char *buffer, const char *metrics)
{
    char *raw = buffer + reply->room;
    if (reply->encoding == ENCODING_SAFETENSORS) {
        char *start =
            safetensors_write_header(raw, reply->tensors, reply->count,
                                     (const char *[]){"metrics", metrics, NULL}, reply->room);
        return (struct bytes){start, (size_t)(raw - start) + reply->raw_size};
    }
    char *end =
        (reply->encoding == ENCODING_V2 ? v2_write_reply : write_json)(buffer, reply, metrics);
    if (reply->control->status != ATTN_OK)
        return (struct bytes){0};
    size_t text = (size_t)(end - buffer);
    return (struct bytes){reply->raw_size ? memmove(raw - text, buffer, text) : buffer,
                          text + reply->raw_size};
}
