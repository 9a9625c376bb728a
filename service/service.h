/* The service: an engine's caches by name, and a thread that frees them when they expire. A server
 * and a Python Engine each own one, and use it through operations.h. */
#ifndef SERVICE_SERVICE_H
#define SERVICE_SERVICE_H

#include "registry.h"

/* Zero means no limit. */
struct service_limits {
    int64_t timeout_ms; /* of a call that gives none */
    int64_t max_gflop, max_reply;
};

struct expiry {
    pthread_t thread;
    struct mutex mutex; /* guards the rest */
    pthread_cond_t changed;
    _Atomic int64_t due_ns;
    bool running;
};

struct service {
    attn_engine *engine; /* borrowed */
    struct service_limits limits;
    struct registry registry;
    struct expiry expiry;
};

/* Takes the caches of the data directory, if `storage` names one. Call service_close afterwards,
 * whatever it returns. */
attn_status service_open(struct service *service, attn_engine *engine, struct service_limits limits,
                         const struct storage_settings *storage, attn_error *error);

/* Once no operation is under way. It fails if something unsaved cannot be written. */
attn_status service_close(struct service *service, attn_error *error);

/* A process that forks stops the thread first, so that the child inherits none of its locks. Each
 * of these two may be repeated. */
void service_stop_expiry(struct service *service);
attn_status service_start_expiry(struct service *service, attn_error *error);

/* Has the thread look at the caches no later than this. */
void service_expire_within(struct service *service, double seconds);

/* Wakes it if a look-up has met a cache that another server deleted, which no clock foretells. */
void service_free_ended(struct service *service, struct registry *registry);

#endif
