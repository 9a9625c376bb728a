/* The resident sequences and blocks of an engine, in the order of their use and of their changes.
 * Without a pager it lists blocks alone, since nothing else can leave memory. */
#ifndef ATTN_LRU_H
#define ATTN_LRU_H

#include "core/runtime/mutex.h"
#include "sequence.h"

TAILQ_HEAD(sequence_queue, cached_sequence);

struct lru {
    struct mutex mutex;
    struct sequence_queue by_use; /* least recently used first */
    struct sequence_queue dirty;  /* by their first change */
    pthread_cond_t dirtied;       /* a first sequence, or any block, has become dirty */
    pthread_cond_t unlocked;      /* `unlocks` has grown, or a pause has ended */
    int64_t unlocks;              /* of sequences, which may then leave memory */
    int lockers, starved;         /* threads that hold sequences, and those that wait for memory */
    int pauses;
};

void lru_init(struct lru *lru);

/* Keeps threads from using the sequence locks that they get, and waits until none is in use. False,
 * with no pause begun, if that is not so by `until_ns`. */
bool lru_pause(struct lru *lru, int64_t until_ns, struct control *control);
void lru_resume(struct lru *lru);

/* These need the mutex. */
void lru_touch(struct lru *lru, struct cached_sequence *sequence);
void lru_mark_dirty(struct lru *lru, struct cached_sequence *sequence);
void lru_mark_clean(struct lru *lru, struct cached_sequence *sequence);
void lru_remove(struct lru *lru, struct cached_sequence *sequence);

#endif
