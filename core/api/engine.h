/* An engine is a backend, the threads that run it, and the memory of its caches. */
#ifndef ATTN_ENGINE_H
#define ATTN_ENGINE_H

#include "core/cache/store.h"
#include "core/kernels/kernel.h"
#include "core/runtime/pool.h"

struct attn_engine {
    const struct backend *backend;
    struct pool *pool;
    int threads;
    struct store store;
};

#endif
