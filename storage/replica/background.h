/* The threads of a replica. Some extend the leases of what is in use, so that no decode step waits
 * for the bucket. One follows what has happened to the rest, and sweeps. */
#ifndef STORAGE_BACKGROUND_H
#define STORAGE_BACKGROUND_H

#include "storage/bucket/bucket.h"
#include "storage/folder/folder.h"

enum { REFRESH_THREADS = 4 };

struct background {
    struct folder *folder;
    struct bucket *bucket; /* its mutex and condition serve these threads too */
    atomic_bool stopping;
    _Atomic int64_t active_until_ns; /* after which no lease is worth extending */
    int started;
    pthread_t threads[1 + REFRESH_THREADS];
};

attn_status background_start(struct background *background, struct folder *folder,
                             struct bucket *bucket, attn_error *error);

/* It does nothing unless threads have started. */
void background_stop(struct background *background);

/* Wakes the threads that extend leases, if they have gone to sleep. */
void background_note_request(struct background *background);

/* One round of each kind of thread. The first is false if no lease was due. */
bool refresh_one(struct background *background);
void refresh_all_and_sweep(struct background *background);

#endif
