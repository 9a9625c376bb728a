#include "engine.h"

#include "core/runtime/blas.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *attn_backend_name(int index)
{
    /* A backend has an entry for each instruction set; it is listed at its first. */
    const struct backend *backend;
    for (int i = 0; (backend = backend_at(i)); i++)
        if (backend == backend_find(backend->name) && index-- == 0)
            return backend->name;
    return NULL;
}

static attn_status unknown_backend(const char *name, attn_error *error)
{
    char known[128] = "auto";
    for (int i = 0; attn_backend_name(i); i++)
        snprintf(known + strlen(known), sizeof known - strlen(known), ", %s", attn_backend_name(i));
    return attn_fail(error, ATTN_INVALID, "backend", "backend is '%s', but this CPU runs: %s", name,
                     known);
}

attn_status attn_engine_create(const attn_engine_config *config, attn_engine **engine,
                               attn_error *error)
{
    const char *name = config->backend ? config->backend : "auto";
    const struct backend *backend = backend_find(name);
    if (!backend)
        return unknown_backend(name, error);
    if (config->threads < 0 || config->threads > ATTN_MAX_THREADS)
        return attn_fail(error, ATTN_INVALID, "threads", "threads is %d, but must be from 0 to %d",
                         config->threads, ATTN_MAX_THREADS);
    int threads =
        config->threads ? config->threads : (int)min64(attn_host_cpus(), ATTN_MAX_THREADS);

    blas_init();
    attn_engine *created = malloc(sizeof *created);
    if (!created)
        return out_of_memory(error);
    *created = (attn_engine){.backend = backend, .pool = pool_create(threads), .threads = threads};
    store_init(&created->store,
               config->cache_memory > 0 ? config->cache_memory : attn_host_memory() / 2);
    if (!created->pool) {
        free(created);
        return attn_fail(error, ATTN_NO_MEMORY, "threads", "could not start %d threads", threads);
    }
    *engine = created;
    return ATTN_OK;
}

attn_engine_info attn_engine_describe(const attn_engine *engine)
{
    return (attn_engine_info){.backend = engine->backend->name,
                              .simd = engine->backend->simd,
                              .blas_kernel = blas_kernel_name(),
                              .threads = engine->threads,
                              .cache_memory = engine->store.limit,
                              .cache_bytes = engine->store.used};
}

void attn_engine_trim(attn_engine *engine)
{
    store_trim(&engine->store);
}

void attn_engine_destroy(attn_engine *engine)
{
    if (!engine)
        return;
    pool_destroy(engine->pool);
    store_trim(&engine->store);
    free(engine);
}
