#include "pointer.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(struct pointer_fields) == 56, "the stored form");

static struct key key_of(const struct pointer *pointer)
{
    return format_key("v2/caches/%s", pointer->name.text);
}

attn_status pointer_get(struct bucket_io *io, struct hex_digest name, struct pointer *pointer)
{
    struct object object;
    *pointer = (struct pointer){.name = name};
    attn_status status = bucket_get(io, key_of(pointer).text, &object);
    if (status != ATTN_OK)
        return status == ATTN_NOT_FOUND ? ATTN_OK : status;
    size_t fixed = (size_t)min64(sizeof pointer->at, (int64_t)object.size);
    memcpy(&pointer->at, object.data, fixed);
    memcpy(pointer->etag, object.etag, ETAG_BYTES);
    pointer->config = strndup(object.data + fixed, object.size - fixed);
    free(object.data);
    return pointer->config ? ATTN_OK : out_of_memory(&io->error);
}

attn_status pointer_put(struct bucket_io *io, struct pointer *pointer, const char *config)
{
    struct object object = {.size = sizeof pointer->at + strlen(config)};
    if (!(object.data = malloc(object.size + SEAL_BYTES)))
        return out_of_memory(&io->error);
    memcpy(mempcpy(object.data, &pointer->at, sizeof pointer->at), config, strlen(config) + 1);
    attn_status status = bucket_put(io, key_of(pointer).text, pointer->etag, &object);
    free(object.data);
    TRY(status);
    memcpy(pointer->etag, object.etag, ETAG_BYTES);
    return ATTN_OK;
}

attn_status pointer_delete(struct bucket_io *io, struct pointer *pointer)
{
    pointer->at =
        (struct pointer_fields){pointer->at.origin, pointer->at.incarnation,
                                .used_until = max64(wall_ns(), pointer->at.used_until + 1)};
    bucket_want_sweep(io->bucket);
    return pointer_put(io, pointer, "");
}

attn_status pointer_make_cache(struct bucket_io *io, const struct pointer *pointer,
                               attn_cache **cache)
{
    struct cache_config *config;
    attn_error cause;
    attn_status status = cache_config_from_text(pointer->config, &config, &cause);
    if (status == ATTN_INVALID)
        return attn_fail(&io->error, ATTN_DAMAGED, "name",
                         "the cache in the store is damaged, or from a newer attnd: %.300s",
                         cause.message);
    TRY(conclude(status, &cause, &io->error));
    status = cache_create(io->bucket->manager, config, cache, &io->error);
    free(config);
    return status;
}
