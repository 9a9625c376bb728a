/* The data directory's index, in SQLite: the caches, their manifests, and which segments those use.
 * Any thread may call these. Each change is one transaction, and is on disk when it returns. */
#ifndef STORAGE_INDEX_H
#define STORAGE_INDEX_H

#include "segment.h"
#include "storage/base/manifest.h"

enum { FOLDER_VERSION = 2 };

struct index;

struct cache_row {
    int64_t key;
    const char *name, *config;
    double ttl_s, sequence_ttl_s;
    struct cache_record record;
};

struct entry_state {
    struct sequence_record record;
    struct change_log changes;
};

/* A sequence or a block. */
struct entry_row {
    struct cache_row cache; /* the index gives only its key */
    struct sequence_name name;
    int64_t used; /* in wall_ns */
    struct entry_state state;
    struct manifest *manifest; /* as stored, and so perhaps unsound. A put without it keeps that. */
    size_t size;
    bool version_1; /* its last pages may still hold stale rows */
};

/* A change of the index. Any part may be empty. */
struct revision {
    const struct cache_row *define;
    const struct segment *segments; /* new files */
    int64_t segment_count;
    const struct entry_row *put, *erase;
    int64_t put_count, erase_count;
    int64_t erase_cache;            /* its key */
    const struct segment *scrubbed; /* its dead pages are gone, and it now has this size */
};

/* What a change has done to segments. Free `unused`. */
struct outcome {
    uint64_t *unused; /* no manifest names these any more */
    size_t unused_count;
    bool dead_pages; /* some others may have lost pages */
};

/* Unless `fresh`, the index must exist. One of version 1 is migrated. */
attn_status index_open(const char *path, bool fresh, struct index **opened, attn_error *error);
void index_close(struct index *index);

attn_status index_revise(struct index *index, const struct revision *revision,
                         struct outcome *outcome, attn_error *error);

/* Fills in the row of this cache and name. Free its manifest, which is NULL if there is no such
 * row. */
attn_status index_get(struct index *index, struct entry_row *row, attn_error *error);

/* Also true if the index cannot say. */
bool index_may_have_segment(struct index *index, uint64_t number);

/* Finds a segment that may have dead pages. Its number is 0 if there is none. */
struct segment index_unscrubbed_segment(struct index *index);

/* Gives the name of the first entry after `*cursor`, at first 0, that uses the segment.
 * ATTN_NOT_FOUND past the last. */
attn_status index_next_user(struct index *index, uint64_t segment, int64_t *cursor,
                            struct entry_row *row, attn_error *error);

/* Gives the names of up to `most` blocks, the least recently used first. With a `name_prefix`, only
 * of the caches whose names start so. */
int index_oldest_blocks(struct index *index, const char *name_prefix, struct entry_row rows[],
                        int most);

/* Visits each cache, and after it its segments and sequences, before any other thread uses the
 * index. */
struct index_visitor {
    attn_status (*cache)(void *context, const struct cache_row *row, attn_error *error);
    void (*segment)(void *context, struct segment segment);
    attn_status (*sequence)(void *context, const struct entry_row *row, attn_error *error);
    void *context;
};
attn_status index_visit(struct index *index, const struct index_visitor *visitor,
                        attn_error *error);

/* Fills an empty file, which lies beside the index, with a copy of it. */
attn_status index_copy(struct index *index, const char *name, attn_error *error);

/* Free the list afterwards, whatever it returns. */
attn_status index_list_segments(struct index *index, struct segment **segments, int64_t *count,
                                attn_error *error);

/* Of the segments, and of the index itself. */
int64_t index_folder_bytes(const struct index *index);

#endif
