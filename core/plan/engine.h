/* An engine is a backend, the threads that run it, and the memory of its caches. */
#ifndef ATTN_ENGINE_H
#define ATTN_ENGINE_H

#include "core/cache/eviction.h"
#include "core/kernels/backend.h"
#include "core/runtime/pool.h"

struct attn_engine {
    struct backend backend;
    struct pool *pool;
    int threads;
    struct cache_manager caches;
    int notice_count;
    char notices[MOST_KERNELS + 2][160];
};

void engine_add_notice(attn_engine *engine, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#endif
