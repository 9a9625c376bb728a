/* The table of operations. The server makes a route of each row, and an Engine looks rows up.
 *
 * A caller goes through invocation_init, operation_run and invocation_end. */
#ifndef SERVICE_OPERATIONS_H
#define SERVICE_OPERATIONS_H

#include "invocation.h"

enum scope { ON_SERVICE, ON_CACHE, ON_SEQUENCE };
enum verb { VERB_GET, VERB_PUT, VERB_DELETE, VERB_RUN, VERBS };

enum operation_trait {
    HOLDS_CACHE = 1, /* the cache is held for it, which counts as a use */
    CHANGES = 2,     /* success means that a cache has changed */
    SLOW = 4,        /* it may wait or compute for long */
    TIMED = 8,       /* it takes the argument timeout_ms */
    PAGED = 16,      /* it takes the arguments limit and after */
    JSON_BODY = 32,  /* its body, if any, is parsed for it */
};

/* If it sets no reply, that is {"status":"ok"}. `error` is the invocation's. */
typedef attn_status operation_function(struct invocation *invocation, attn_error *error);

struct operation {
    enum scope scope;
    enum verb verb;
    const char *name; /* empty for a verb that acts on the cache or the sequence itself */
    operation_function *function;
    unsigned traits;
    enum call_kind call; /* if its body is tensors; the arguments are then the call's options */
};

extern const struct operation operations[]; /* ends with a NULL name */

/* NULL if there is none. */
const struct operation *operation_find(enum scope scope, enum verb verb, const char *name);

/* Holds and reads what the row asks for, and runs its function. The caller may have begun the call
 * itself, to give it options. */
attn_status operation_run(struct invocation *invocation, const struct operation *operation,
                          struct message message);

/* attention.c */
operation_function attend, diagnose;

/* caches.c */
operation_function list_caches, create_cache, describe_cache, delete_cache;

/* sequences.c */
operation_function new_sequence, publish_prefix, match_prefix, save_sequence, fork_sequence,
    export_sequence, import_sequence, delete_sequence;

#endif
