/* The files that hold pages. A segment is written once, under a random number. Pages that no
 * manifest names any more are erased from it, and it is removed with the last. */
#ifndef STORAGE_SEGMENT_H
#define STORAGE_SEGMENT_H

#include "core/pages/page_pool.h"

struct segment {
    uint64_t number;
    int64_t bytes;
    int64_t cache; /* its key in the index, where that is needed */
};

struct segment_name {
    char text[20];
};

struct segment_name segment_name(uint64_t number);

/* A segment that is open. Zero it first; `segment.number` is 0 while there is none. */
struct segment_file {
    struct segment segment;
    int descriptor;
};

/* Those that give an int give 0 or an errno. `folder` is the descriptor of the segments' folder. */

int segment_create(int folder, struct segment_file *file);
int segment_append(struct segment_file *file, const void *page, size_t bytes, struct place *place);

/* Syncs and closes it. The folder needs a sync too. */
int segment_finish(struct segment_file *file);
void segment_close(struct segment_file *file);

/* Keeps `file` on the segment that it last read. EBADMSG if the page is not what was written. */
int segment_read(int folder, struct segment_file *file, struct place place, void *page,
                 size_t bytes);

/* Asks the system to start reading a whole segment. */
void segment_prefetch(int folder, uint64_t number);

/* Erases the bytes from `first` up to `end`, and gives their room back. */
int segment_erase(int folder, uint64_t number, int64_t first, int64_t end);

void segment_remove(int folder, uint64_t number);

/* Removes the files that `wanted` turns down, which a crash has left. */
int segments_sweep(int folder, bool (*wanted)(void *context, uint64_t number), void *context);

/* The status for an errno of a write. */
attn_status write_failure(int number, attn_error *error);

#endif
