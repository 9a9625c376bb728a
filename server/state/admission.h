/* The gate: bounds the bytes and the requests in flight, and closes for shutdown. */
#ifndef SERVER_ADMISSION_H
#define SERVER_ADMISSION_H

#include "settings.h"

#include <pthread.h>
#include <stdatomic.h>

enum server_state { SERVING, UNREADY, DRAINING };

/* Requests that wait for a place in the queue. */
struct waiters {
    pthread_cond_t vacancy;
    int64_t waiting;
};

struct admission {
    const struct settings *settings;
    _Atomic enum server_state state;
    _Atomic int64_t bytes;
    _Atomic int64_t in_flight; /* requests, from their headers to the end of their reply */
    _Atomic int64_t queued;    /* of those, the ones between decoding and a reply */
    pthread_mutex_t lock;
    struct waiters front, back; /* with their bodies, and before them */
};

#define ADMISSION_INIT(given)                                                                      \
    {                                                                                              \
        given, .lock = PTHREAD_MUTEX_INITIALIZER, .front.vacancy = PTHREAD_COND_INITIALIZER,       \
               .back.vacancy = PTHREAD_COND_INITIALIZER                                            \
    }

/* What one request holds. */
struct permit {
    bool entered;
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
 * Even a dropped body costs a twentieth of a small request, so clients that retry at once could
 * spend the cores on refusals. One that is back before `retry_after_ns` waits that much longer. */
attn_status admission_await_room(struct admission *admission, int64_t retry_after_ns,
                                 attn_error *error);

attn_status admission_enqueue(struct admission *admission, attn_error *error);
void admission_dequeue(struct admission *admission);

#endif
