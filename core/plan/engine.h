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

/* The settings of attn_engine_open. Zero is each one's default. */
typedef struct attn_engine_config {
    int threads;
    const char *backend;
    int64_t cache_memory;
} attn_engine_config;

attn_status attn_engine_create(const attn_engine_config *config, attn_engine **engine,
                               attn_error *error);

/* The same, with a backend that the caller has put together. */
attn_status engine_create(const attn_engine_config *config, const struct backend *backend,
                          attn_engine **engine, attn_error *error);

void engine_add_notice(attn_engine *engine, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#endif
