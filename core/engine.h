/* An engine is a backend and the threads that run it. */
#ifndef ATTN_ENGINE_H
#define ATTN_ENGINE_H

#include "kernel.h"
#include "pool.h"

struct attn_engine {
    const struct backend *backend;
    struct pool *pool;
    int threads;
};

#endif
