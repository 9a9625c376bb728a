/* Exports and imports sequences. docs/caches.md defines the versions of their portable form. */
#ifndef ATTN_EXPORT_H
#define ATTN_EXPORT_H

#include "cache.h"

/* From version 2 on, `k` holds the bytes of all rows, and `v` the text of the cache's config. */
static inline bool is_packed(const attn_sequence_data *data)
{
    return data->lengths.rank == 2;
}

/* Of data that is filled in. */
int sequence_data_version(const attn_sequence_data *data);

attn_status sequence_export(attn_cache *cache, int64_t id, attn_sequence_data *data,
                            attn_sequence_allocator *allocate, void *context,
                            struct control *control, attn_error *error);
attn_status sequence_import(attn_cache *cache, int64_t id, const attn_sequence_data *data,
                            struct control *control, attn_error *error);

#endif
