/* A plan is a validated request that holds the locks of its sequences. Executing it writes to the
 * cache, summarises the mask and runs the passes. Committing it makes the writes visible. */
#ifndef ATTN_PLAN_H
#define ATTN_PLAN_H

#include "core/cache/cached_call.h"
#include "core/diagnose/diagnose.h"
#include "core/problem/metrics.h"
#include "engine.h"

struct attn_plan {
    attn_engine *engine;
    struct request request;
    struct control control;
    struct problem problem;
    struct cached_call cached;
    attn_outputs outputs; /* with the memory that has been bound to them */
    struct metrics metrics;
    bool succeeded;
    struct widening widening;
    struct analysis *analysis; /* of the last diagnosis; owned */
};

/* attn_call_plan, for a request as the library holds it. */
attn_status plan_create(attn_engine *engine, const struct request *request, attn_plan **plan,
                        attn_error *error);

#endif
