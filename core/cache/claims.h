/* Who may read and who may change each sequence of a cache.
 *
 * A claim names all its sequences at once, and claims are granted in order of arrival, so there is
 * neither deadlock nor starvation. */
#ifndef ATTN_CLAIMS_H
#define ATTN_CLAIMS_H

#include "core/runtime/control.h"

#include <sys/queue.h>

struct ids {
    const int64_t *sorted;
    int64_t count;
};

struct claim {
    struct ids reads, writes;
    bool patient;   /* while it waits for earlier claims, later readers may pass it */
    bool exclusive; /* it shares nothing, not even what it reads */
    bool granted;
    TAILQ_ENTRY(claim) link;
};

struct claims {
    pthread_mutex_t lock;
    pthread_cond_t released;
    TAILQ_HEAD(, claim) queue;
};

void claims_init(struct claims *claims);
void claims_free(struct claims *claims);

/* Waits for the claim's turn. Fails, holding nothing, only if `control` says stop. */
attn_status claim_take(struct claims *claims, struct claim *claim, struct control *control);

/* False, holding nothing, if it would have to wait. */
bool claim_try(struct claims *claims, struct claim *claim);

/* Does nothing if the claim is not held. */
void claim_release(struct claims *claims, struct claim *claim);

#endif
