/* The gate: bounds the bytes and the requests in flight, shares them out among tenants, and closes
 * for shutdown. */
#ifndef SERVER_ADMISSION_H
#define SERVER_ADMISSION_H

#include "core/runtime/share.h"
#include "settings.h"

#include <pthread.h>
#include <stdatomic.h>

/* How long a request waits for a place in a full queue. It rides out bursts. */
enum { QUEUE_WAIT_NS = 250000000 };

enum server_state { SERVING, UNREADY, DRAINING };

/* Requests that wait for a place in the queue. */
struct waiters {
    pthread_cond_t vacancy;
    int64_t waiting;
};

/* What one tenant holds. Each has a queue of its own, so none can fill another's. */
struct allotment {
    struct share share; /* of the cores */
    _Atomic int64_t bytes, connections;
    _Atomic int64_t requests; /* from their headers until their thread is done with them */
    int64_t paced_until_ns, parsing_until_ns; /* the admission's `pacing` guards these */
    pthread_mutex_t lock;                     /* guards the rest */
    int64_t queued;
    struct waiters front, back; /* with their bodies, and before them */
};

#define ALLOTMENT_INIT                                                                             \
    {                                                                                              \
        .lock = PTHREAD_MUTEX_INITIALIZER, .front.vacancy = PTHREAD_COND_INITIALIZER,              \
        .back.vacancy = PTHREAD_COND_INITIALIZER                                                   \
    }

struct admission {
    const struct settings *settings;
    _Atomic enum server_state state;
    _Atomic int64_t tenants; /* with the operator */
    _Atomic int64_t bytes;
    _Atomic int64_t in_flight; /* requests, from their headers to the end of their reply */
    _Atomic int64_t queued;    /* of those, the ones between decoding and a reply */
    pthread_mutex_t pacing;
    struct recent_shares working;
    int cores;
};

#define ADMISSION_INIT(given)                                                                      \
    {                                                                                              \
        given, .tenants = 1, .pacing = PTHREAD_MUTEX_INITIALIZER                                   \
    }

/* What one request holds. */
struct permit {
    struct allotment *allotment; /* set before any of the calls below, but for a refund */
    bool entered;
    bool expected; /* it has found room in the queue, but not yet taken its place */
    int64_t bytes;
};

/* Fails once a shutdown has begun. */
attn_status admission_ready(const struct admission *admission, attn_error *error);

attn_status admission_enter(struct admission *admission, struct permit *permit, attn_error *error);
void admission_leave(struct admission *admission, struct permit *permit);

/* Charges the request for more memory. A `trial` only asks whether that would succeed. */
attn_status admission_charge(struct admission *admission, struct permit *permit, double bytes,
                             bool trial, attn_error *error);

/* Lowers the request's charge to at most `bytes`. */
void admission_refund(struct admission *admission, struct permit *permit, int64_t bytes);

/* Before the body: waits until the queue has a place, so that a refusal needs no buffer. It does
 * not take the place, or slow uploads could hold them all.
 *
 * It waits for `penalty_ns` longer than others do. */
attn_status admission_await_room(struct admission *admission, struct permit *permit,
                                 int64_t penalty_ns, attn_error *error);

attn_status admission_enqueue(struct admission *admission, struct permit *permit,
                              attn_error *error);
void admission_dequeue(struct admission *admission, struct permit *permit);

#endif
