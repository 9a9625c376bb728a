/* Starts, describes and ends engines. */
#ifndef ATTN_API_ENGINE_H
#define ATTN_API_ENGINE_H

#include "core/plan/engine.h"

/* The settings of attn_engine_open. Zero is each one's default. */
struct engine_config {
    int threads;
    const char *backend;
    int64_t cache_memory;
};

attn_status engine_open(const struct engine_config *config, attn_engine **engine,
                        attn_error *error);

/* The same, with a backend that the caller has put together. */
attn_status engine_create(const struct engine_config *config, const struct backend *backend,
                          attn_engine **engine, attn_error *error);

#endif
