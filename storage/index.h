/* The data folder's index, in SQLite: the caches, their manifests, and which segments those use.
 * Any thread may call these. Each change is one transaction, and is on disk when it returns. */
#ifndef KEEP_INDEX_H
#define KEEP_INDEX_H

#include "manifest.h"
#include "segments.h"

enum { FOLDER_VERSION = 1 };

struct index;

struct cache_row {
    int64_t key;
    const char *name, *config;
    double ttl_s, sequence_ttl_s;
};

struct entry_row {
    struct cache_row cache; /* the index gives only its key */
    struct sequence_name name;
    int64_t used;              /* nanoseconds since 1970 */
    uint64_t version;          /* as in struct keeping */
    struct manifest *manifest; /* as stored, and so perhaps unsound */
    size_t size;
};

/* A change of the index. Any part may be empty. */
struct revision {
    const struct cache_row *define;
    const struct segment *segments; /* new files */
    int64_t segment_count;
    const struct entry_row *put, *erase;
    int64_t put_count, erase_count;
    int64_t erase_cache; /* its key */
};

/* `retire` learns of each segment that a change has left unused. Unless `fresh`, the index must
 * exist. */
attn_status index_open(const char *path, bool fresh,
                       void (*retire)(void *context, uint64_t segment), void *context,
                       struct index **opened, attn_error *error);
void index_close(struct index *index);

attn_status index_revise(struct index *index, const struct revision *revision, attn_error *error);

/* Fills in the row of this cache and name. Free its manifest, which is NULL if there is no such
 * row. */
attn_status index_get(struct index *index, struct entry_row *row, attn_error *error);

/* Also true if the index cannot say. */
bool index_may_have_segment(struct index *index, uint64_t number);
bool index_has_segment(struct index *index, uint64_t number);

/* Gives the names of up to `most` blocks, the least recently used first. */
int index_oldest_blocks(struct index *index, struct entry_row rows[], int most);

/* Visits each cache, and after it its sequences. */
struct index_visitor {
    attn_status (*cache)(void *context, const struct cache_row *row, attn_error *error);
    attn_status (*sequence)(void *context, const struct entry_row *row, attn_error *error);
    void *context;
};
attn_status index_visit(struct index *index, const struct index_visitor *visitor,
                        attn_error *error);

/* Of the segments, and of the index itself. */
int64_t index_folder_bytes(const struct index *index);

#endif
