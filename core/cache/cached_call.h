/* An attention call's hold on a cache: a transaction with an update for each sequence of the batch.
 * The call attends over those updates. */
#ifndef ATTN_CACHED_CALL_H
#define ATTN_CACHED_CALL_H

#include "core/problem/problem.h"
#include "transaction.h"

struct cached_call {
    struct transaction transaction;
    int64_t *sorted_ids;
    struct view queries; /* as the request gave them */
    void *rotated_queries;
    int extensions;
    const struct page_layout *layouts[2]; /* of each */
};

/* Gives the geometry of the request's layer. With value_from_key, it gives the request a v. */
attn_status cached_call_geometry(struct request *request, attn_cache_geometry *geometry,
                                 attn_error *error);

/* Locks the sequences, sets pages aside, and makes them the problem's source of keys.
 * Call cached_call_close afterwards, whatever it returns. */
attn_status cached_call_open(struct cached_call *call, const struct request *request,
                             struct problem *problem, struct control *control, attn_error *error);

/* Once the problem is complete: fails if it would see a key that has been freed. */
attn_status cached_call_check_reach(const struct cached_call *call, const struct problem *problem,
                                    attn_error *error);

void cached_call_close(struct cached_call *call);

#endif
