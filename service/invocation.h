/* One call of an operation: who makes it, what it is given, what it holds, and its reply. */
#ifndef SERVICE_INVOCATION_H
#define SERVICE_INVOCATION_H

#include "core/plan/plan.h"
#include "proto/decode.h"
#include "proto/report.h"
#include "service.h"

#define MEDIA_JSON        "application/json"
#define MEDIA_SAFETENSORS "application/x-safetensors"

/* What the service needs of whoever calls it. Each function is passed the invocation's context. */
struct caller {
    bool (*cancelled)(void *context); /* any thread may ask */

    /* Memory for the reply, aligned to a cache line, which stays the caller's and replaces any that
     * it gave before. It may hold another request's bytes. NULL if memory ran out. */
    char *(*allocate)(void *context, size_t size);

    /* These two may be NULL. The first is told of memory that is about to be used, and may refuse.
     * The second says whether the caller would rather have media type `a` than `b`. */
    attn_status (*charge)(void *context, double bytes);
    bool (*prefers)(void *context, const char *a, const char *b);
};

struct argument {
    const char *name, *text; /* a flag needs no text */
};

enum { MAX_ARGUMENTS = 64 };

/* All of it is borrowed until the invocation ends. */
struct message {
    const char *cache, *sequence; /* a name and an id, as far as the operation's scope has them */
    const struct argument *arguments;
    int argument_count;
    struct bytes body;
    struct framing framing;
};

struct invocation {
    struct service *service;
    struct registry *registry;
    struct owner *owner; /* of the caches that this caller may reach; at first the operator */
    const struct caller *caller;
    void *context;
    attn_error *error;

    const struct operation *operation;
    bool on_caches; /* the operation manages caches, even if the message names none */
    struct message message;
    struct control control; /* a plan has its own */
    int64_t sequence;
    struct paging {
        int64_t limit;     /* of caches, and of sequences in each */
        const char *after; /* a name or an id, or NULL */
    } paging;
    int64_t start_ns; /* of the deadline: before the body is parsed */
    double parse_ms;

    /* These are held until the invocation ends. */
    struct named_cache *held;
    json_t *json; /* the parsed body, if there is one and the operation takes JSON */
    struct call call;
    attn_plan *plan;

    struct {
        struct bytes body; /* in the caller's memory, in `short_text`, or static */
        const char *media_type;
        size_t text_size;            /* of a v2 reply that raw tensors follow; otherwise 0 */
        struct metrics_text metrics; /* of attention; otherwise empty */
        char short_text[40];
    } reply;
    bool changed; /* a cache has changed, whatever becomes of the reply */
};

void invocation_init(struct invocation *invocation, struct service *service,
                     const struct caller *caller, void *context, attn_error *error);

/* The stored name of the cache that the message names. */
struct stored_name invocation_cache_name(const struct invocation *invocation);

/* Holds the cache that the message names. Start the clock first, if a bucket may be asked. */
attn_status invocation_hold(struct invocation *invocation);

/* Validates the call, locks its sequences and charges for its memory. */
attn_status invocation_plan(struct invocation *invocation);

/* Lets go of all but the reply. What attention wrote to a cache stands only with `commit`. */
void invocation_end(struct invocation *invocation, bool commit);

/* Sets the deadline, counted from `start_ns`. A timeout of 0 stands for the service's. */
void invocation_start_clock(struct invocation *invocation, double timeout_ms);

/* Fails if the deadline has passed. */
attn_status invocation_check_clock(struct invocation *invocation);

attn_status invocation_charge(struct invocation *invocation, double bytes);

/* A buffer for a reply that is written in place, if the limits allow. */
attn_status reply_reserve(struct invocation *invocation, size_t size, char **buffer);

/* Each of these two takes its value, and reads NULL or no data as a failed allocation. */
attn_status reply_json(struct invocation *invocation, json_t *value);
attn_status reply_text(struct invocation *invocation, struct bytes text, const char *media_type);

/* {"status":"ok"} and {"KEY":NUMBER}. Neither can fail, so they may follow a change. */
attn_status reply_ok(struct invocation *invocation);
attn_status reply_number(struct invocation *invocation, const char *key, int64_t number);

#endif
