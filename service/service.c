#include "service.h"

/* A pass visits every cache, so what falls due this soon after one waits for the next. */
enum { LEAST_PAUSE_NS = 100000000 };

static void *expire_when_due(void *context)
{
    struct service *service = context;
    struct expiry *expiry = &service->expiry;
    mutex_lock(&expiry->mutex);
    for (int64_t earliest_ns = 0; expiry->running;) {
        int64_t until_ns = max64(expiry->due_ns, earliest_ns);
        if (now_ns() < until_ns) {
            mutex_wait(&expiry->mutex, &expiry->changed, until_ns, &(struct control){0});
            continue;
        }
        expiry->due_ns = INT64_MAX; /* so that what is asked for during the pass is kept */
        mutex_unlock(&expiry->mutex);
        int64_t next_ns = registry_expire(&service->registry);
        earliest_ns = now_ns() + LEAST_PAUSE_NS;
        mutex_lock(&expiry->mutex);
        expiry->due_ns = min64(expiry->due_ns, next_ns);
    }
    mutex_unlock(&expiry->mutex);
    return NULL;
}

void service_expire_within(struct service *service, double seconds)
{
    struct expiry *expiry = &service->expiry;
    int64_t due_ns = now_ns() + duration_ns(seconds);
    if (due_ns >= expiry->due_ns)
        return;
    mutex_lock(&expiry->mutex);
    expiry->due_ns = min64(expiry->due_ns, due_ns);
    pthread_cond_signal(&expiry->changed);
    mutex_unlock(&expiry->mutex);
}

void service_free_ended(struct service *service, struct registry *registry)
{
    if (!registry->storage)
        return;
    mutex_lock(&registry->mutex);
    bool any = registry->expired;
    mutex_unlock(&registry->mutex);
    if (any)
        service_expire_within(service, 0);
}

attn_status service_start_expiry(struct service *service, attn_error *error)
{
    struct expiry *expiry = &service->expiry;
    if (expiry->running)
        return ATTN_OK;
    expiry->running = true;
    if (pthread_create(&expiry->thread, NULL, expire_when_due, service) == 0)
        return ATTN_OK;
    expiry->running = false;
    return attn_fail(error, ATTN_NO_MEMORY, NULL, "could not start the thread that expires caches");
}

void service_stop_expiry(struct service *service)
{
    struct expiry *expiry = &service->expiry;
    if (!expiry->running)
        return;
    mutex_lock(&expiry->mutex);
    expiry->running = false;
    pthread_cond_signal(&expiry->changed);
    mutex_unlock(&expiry->mutex);
    pthread_join(expiry->thread, NULL);
}

attn_status service_open(struct service *service, attn_engine *engine, struct service_limits limits,
                         const struct storage_settings *storage, attn_error *error)
{
    *service = (struct service){
        engine, limits, .expiry = {.mutex = MUTEX(RANK_LEAF), .changed = PTHREAD_COND_INITIALIZER}};
    TRY(registry_open(&service->registry, engine, storage, error));
    return service_start_expiry(service, error);
}

attn_status service_close(struct service *service, attn_error *error)
{
    service_stop_expiry(service);
    return registry_close(&service->registry, error);
}
