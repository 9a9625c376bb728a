#include "engine.h"

#include "core/cache/cache.h"
#include "core/plan/self_check.h"
#include "core/runtime/blas.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *attn_backend_name(int index)
{
    /* A backend has a level for each instruction set; it is listed at its first. */
    struct backend backend;
    const char *last = "";
    for (int i = 0; backend_at(cpu_probe(), i, &backend); i++, last = backend.name)
        if (strcmp(backend.name, last) != 0 && index-- == 0)
            return backend.name;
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

attn_status engine_create(const struct engine_config *config, const struct backend *backend,
                          attn_engine **engine, attn_error *error)
{
    if (config->threads < 0 || config->threads > ATTN_MAX_THREADS)
        return attn_fail(error, ATTN_INVALID, "threads", "threads is %d, but must be from 0 to %d",
                         config->threads, ATTN_MAX_THREADS);
    int threads =
        config->threads ? config->threads : (int)min64(attn_host_cpus(), ATTN_MAX_THREADS);

    blas_init();
    attn_engine *created = malloc(sizeof *created);
    if (!created)
        return out_of_memory(error);
    *created = (attn_engine){.backend = *backend, .pool = pool_create(threads), .threads = threads};
    cache_manager_init(&created->caches,
                       config->cache_memory > 0 ? config->cache_memory : attn_host_memory() / 2);
    if (!created->pool) {
        free(created);
        return attn_fail(error, ATTN_NO_MEMORY, "threads", "could not start %d threads", threads);
    }
    attn_status status = self_check(created, error);
    if (status == ATTN_OK)
        *engine = created;
    else
        attn_engine_destroy(created);
    return status;
}

attn_status engine_open(const struct engine_config *config, attn_engine **engine, attn_error *error)
{
    const char *name = config->backend ? config->backend : "auto";
    struct backend backend;
    if (!backend_find(cpu_probe(), name, &backend))
        return unknown_backend(name, error);
    TRY(engine_create(config, &backend, engine, error));
    if (cpu_probe()->refused & CPU_AMX)
        engine_add_notice(*engine, "this CPU has AMX, but Linux does not let attnd use it");
    return ATTN_OK;
}

const char *attn_engine_kernel(const attn_engine *engine, int index)
{
    const struct kernel *const *kernel = engine->backend.kernels;
    for (; *kernel && index != 0; index--)
        kernel++;
    return *kernel ? (*kernel)->name : NULL;
}

const char *attn_engine_notice(const attn_engine *engine, int index)
{
    return index >= 0 && index < engine->notice_count ? engine->notices[index] : NULL;
}

attn_engine_info attn_engine_describe(const attn_engine *engine)
{
    return (attn_engine_info){.backend = engine->backend.name,
                              .simd = engine->backend.simd,
                              .blas_kernel = blas_kernel_name(),
                              .threads = engine->threads,
                              .cache_memory = engine->caches.pool.limit,
                              .cache_bytes = engine->caches.pool.used};
}

attn_status attn_engine_revive(attn_engine *engine, attn_error *error)
{
    struct pool *pool = pool_create(engine->threads);
    if (!pool)
        return attn_fail(error, ATTN_NO_MEMORY, "threads", "could not start %d threads",
                         engine->threads);
    pool_discard(engine->pool);
    engine->pool = pool;
    return ATTN_OK;
}

attn_status attn_cache_open(attn_engine *engine, const char *const fields[], attn_cache **cache,
                            attn_error *error)
{
    struct cache_config *config;
    double sequence_ttl_s;
    TRY(cache_config_read(fields, &config, &sequence_ttl_s, error));
    attn_status status = cache_create(&engine->caches, config, cache, error);
    free(config);
    TRY(status);
    (*cache)->sequence_ttl_s = sequence_ttl_s;
    return ATTN_OK;
}

void attn_engine_trim(attn_engine *engine)
{
    page_pool_trim(&engine->caches.pool);
}

void attn_engine_destroy(attn_engine *engine)
{
    if (!engine)
        return;
    pool_destroy(engine->pool);
    page_pool_trim(&engine->caches.pool);
    free(engine);
}
