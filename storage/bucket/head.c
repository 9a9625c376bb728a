#include "head.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(struct head_fields) == 48 && sizeof(struct row_extent) == 32,
               "the stored form");

static size_t span_bytes(const struct head *head)
{
    return head->at.track_count * sizeof *head->spans;
}

static size_t extent_bytes(const struct head *head)
{
    return head->at.extent_count * sizeof *head->extents;
}

uint64_t tag_of(const char *etag)
{
    return checksum(etag, strlen(etag)) | 1;
}

static attn_status decode(struct head *head, const struct object *object, attn_error *error)
{
    memcpy(&head->at, object->data, (size_t)min64(sizeof head->at, (int64_t)object->size));
    if (object->size != sizeof head->at + span_bytes(head) + extent_bytes(head))
        return ATTN_DAMAGED;
    if (!(head->spans = malloc(span_bytes(head) + 1)) ||
        !(head->extents = malloc(extent_bytes(head) + 1)))
        return out_of_memory(error);
    memcpy(head->spans, object->data + sizeof head->at, span_bytes(head));
    memcpy(head->extents, object->data + sizeof head->at + span_bytes(head), extent_bytes(head));
    return ATTN_OK;
}

attn_status head_get(struct bucket_io *io, const struct remote_cache *remote, int64_t id,
                     struct head *head)
{
    struct object object;
    *head = (struct head){.key = data_key(remote, format_key("heads/%" PRId64, id).text)};
    attn_status status = bucket_get(io, head->key.text, &object);
    if (status == ATTN_OK)
        status = decode(head, &object, &io->error);
    free(object.data);
    memcpy(head->etag, object.etag, ETAG_BYTES);
    if (status == ATTN_DAMAGED)
        head->at = (struct head_fields){tag_of(head->etag), tag_of(head->etag),
                                        .used_until = wall_ns(), .status = HEAD_DAMAGED};
    return status == ATTN_NOT_FOUND || status == ATTN_DAMAGED ? ATTN_OK : status;
}

void head_free(struct head *head)
{
    free(head->spans);
    free(head->extents);
    head->spans = NULL;
    head->extents = NULL;
}

attn_status head_put(struct bucket_io *io, struct head *head)
{
    struct object object = {.size = sizeof head->at + span_bytes(head) + extent_bytes(head)};
    if (!(object.data = malloc(object.size + SEAL_BYTES)))
        return out_of_memory(&io->error);
    char *end = mempcpy(object.data, &head->at, sizeof head->at);
    if (head->at.track_count)
        end = mempcpy(end, head->spans, span_bytes(head));
    if (head->at.extent_count)
        memcpy(end, head->extents, extent_bytes(head));
    attn_status status = bucket_put(io, head->key.text, head->etag, &object);
    free(object.data);
    TRY(status);
    memcpy(head->etag, object.etag, ETAG_BYTES);
    return ATTN_OK;
}

attn_status head_delete(struct bucket_io *io, struct head *head, enum head_status cause)
{
    head->at.status = cause;
    head->at.track_count = head->at.extent_count = 0;
    head->at.used_until = wall_ns();
    head->at.generation++;
    return head_put(io, head);
}

attn_status head_fence(struct bucket_io *io, struct head *head, uint32_t generation)
{
    head->at.generation = (uint32_t)max64(head->at.generation, (int64_t)generation - 1);
    if (!head_exists(head))
        return head_delete(io, head, head->at.status ? head->at.status : HEAD_EXPIRED);
    head->at.generation++;
    return head_put(io, head);
}
