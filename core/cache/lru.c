#include "lru.h"

void lru_init(struct lru *lru)
{
    *lru = (struct lru){MUTEX(RANK_LRU), TAILQ_HEAD_INITIALIZER(lru->by_use),
                        TAILQ_HEAD_INITIALIZER(lru->dirty), PTHREAD_COND_INITIALIZER,
                        .unlocked = PTHREAD_COND_INITIALIZER};
}

static void unlist(struct lru *lru, struct cached_sequence *sequence)
{
    if (sequence->listed)
        TAILQ_REMOVE(&lru->by_use, sequence, by_use);
    sequence->listed = false;
}

void lru_touch(struct lru *lru, struct cached_sequence *sequence)
{
    unlist(lru, sequence);
    TAILQ_INSERT_TAIL(&lru->by_use, sequence, by_use);
    sequence->listed = true;
}

void lru_mark_dirty(struct lru *lru, struct cached_sequence *sequence)
{
    if (sequence->dirty)
        return;
    if (TAILQ_EMPTY(&lru->dirty) || sequence->name.id == BLOCK_ID)
        pthread_cond_signal(&lru->dirtied);
    TAILQ_INSERT_TAIL(&lru->dirty, sequence, by_change);
    sequence->dirty = true;
    sequence->dirty_ns = now_ns();
}

void lru_mark_clean(struct lru *lru, struct cached_sequence *sequence)
{
    if (sequence->dirty)
        TAILQ_REMOVE(&lru->dirty, sequence, by_change);
    sequence->dirty = false;
}

void lru_remove(struct lru *lru, struct cached_sequence *sequence)
{
    unlist(lru, sequence);
    lru_mark_clean(lru, sequence);
}

bool lru_pause(struct lru *lru, int64_t until_ns, struct control *control)
{
    mutex_lock(&lru->mutex);
    lru->pauses++;
    while (lru->lockers && now_ns() < until_ns &&
           mutex_wait(&lru->mutex, &lru->unlocked, until_ns, control))
        continue;
    bool quiet = !lru->lockers;
    mutex_unlock(&lru->mutex);
    if (!quiet)
        lru_resume(lru);
    return quiet;
}

void lru_resume(struct lru *lru)
{
    mutex_lock(&lru->mutex);
    lru->pauses--;
    lru->unlocks++;
    pthread_cond_broadcast(&lru->unlocked);
    mutex_unlock(&lru->mutex);
}
