#include "invocation.h"

#include <inttypes.h>
#include <string.h>

void invocation_init(struct invocation *invocation, struct service *service,
                     const struct caller *caller, void *context, attn_error *error)
{
    *invocation = (struct invocation){.service = service,
                                      .registry = &service->registry,
                                      .owner = &service->registry.owners,
                                      .caller = caller,
                                      .context = context,
                                      .error = error,
                                      .paging.limit = INT64_MAX,
                                      .start_ns = now_ns()};
}

struct stored_name invocation_cache_name(const struct invocation *invocation)
{
    return owner_qualify(invocation->owner, invocation->message.cache);
}

static double timeout_or_default(const struct invocation *invocation, double timeout_ms)
{
    return timeout_ms ? timeout_ms : (double)invocation->service->limits.timeout_ms;
}

void invocation_start_clock(struct invocation *invocation, double timeout_ms)
{
    control_start(&invocation->control, timeout_or_default(invocation, timeout_ms),
                  invocation->caller->cancelled, invocation->context);
    if (invocation->control.deadline_ns)
        invocation->control.deadline_ns -= now_ns() - invocation->start_ns;
}

attn_status invocation_check_clock(struct invocation *invocation)
{
    struct control *control = &invocation->control;
    control_proceed(control, now_ns());
    return control_explain(control, control->status, invocation->error);
}

/* A plan starts a clock of its own, so it is given the time that is left. */
static attn_status create_plan(struct invocation *invocation, struct request *request)
{
    struct control *control = &invocation->control;
    invocation_start_clock(invocation, request->options.timeout_ms);
    TRY(invocation_check_clock(invocation));
    if (control->deadline_ns && isfinite(control->timeout_ms))
        request->options.timeout_ms = 1e-6 * (double)max64(control->deadline_ns - now_ns(), 1);
    attn_status status =
        plan_create(invocation->service->engine, request, &invocation->plan, invocation->error);
    if (status == ATTN_DEADLINE) { /* so that the message has the caller's own figure */
        control->status = status;
        return control_explain(control, status, invocation->error);
    }
    if (status == ATTN_OK)
        invocation->plan->control.timeout_ms = control->timeout_ms;
    return status;
}

attn_status invocation_hold(struct invocation *invocation)
{
    TRY(registry_hold(invocation->registry, invocation_cache_name(invocation).text,
                      &invocation->control, &invocation->held, invocation->error));
    /* It may just have come from the bucket, with times to live that the thread has not seen. */
    const double ttls_s[] = {invocation->held->ttl_s, invocation->held->cache->sequence_ttl_s};
    for (size_t i = 0; i < COUNT(ttls_s); i++)
        if (ttls_s[i])
            service_expire_within(invocation->service, ttls_s[i]);
    return ATTN_OK;
}

attn_status invocation_plan(struct invocation *invocation)
{
    struct request *request = &invocation->call.request;
    request->most_flops = 1e9 * (double)invocation->service->limits.max_gflop;
    request->cancelled = invocation->caller->cancelled;
    request->context = invocation->context;
    request->cache = invocation->held ? invocation->held->cache : NULL;
    TRY(create_plan(invocation, request));
    if (!invocation->caller->charge) /* the estimate is a walk over the batch */
        return ATTN_OK;
    return invocation_charge(invocation, attn_plan_demand(invocation->plan).bytes);
}

void invocation_end(struct invocation *invocation, bool commit)
{
    if (invocation->plan && commit) {
        attn_plan_commit(invocation->plan);
        invocation->changed = invocation->plan->cached.transaction.committed;
    }
    attn_plan_destroy(invocation->plan);
    json_decref(invocation->json);
    call_free(&invocation->call);
    if (invocation->held)
        registry_release(invocation->registry, invocation->held, true);
    if (invocation->message.cache || invocation->on_caches)
        service_free_ended(invocation->service, invocation->registry);
}

attn_status invocation_charge(struct invocation *invocation, double bytes)
{
    const struct caller *caller = invocation->caller;
    return caller->charge ? caller->charge(invocation->context, bytes) : ATTN_OK;
}

attn_status reply_reserve(struct invocation *invocation, size_t size, char **buffer)
{
    int64_t limit = invocation->service->limits.max_reply;
    if (limit && size > (size_t)limit)
        return attn_fail(invocation->error, ATTN_TOO_LARGE, NULL,
                         "the reply needs %zu bytes, but the limit is %" PRId64 " (--max-reply)",
                         size, limit);
    TRY(invocation_charge(invocation, (double)size));
    *buffer = invocation->caller->allocate(invocation->context, size);
    return *buffer ? ATTN_OK : out_of_memory(invocation->error);
}

static attn_status reply_with(struct invocation *invocation, const char *data, size_t size,
                              const char *media_type)
{
    invocation->reply.body = (struct bytes){(char *)data, size};
    invocation->reply.media_type = media_type;
    return data ? ATTN_OK : out_of_memory(invocation->error);
}

attn_status reply_json(struct invocation *invocation, json_t *value)
{
    size_t size = value ? json_dumpb(value, NULL, 0, REPORT_FORMAT) : 0;
    char *text = size ? invocation->caller->allocate(invocation->context, size + 1) : NULL;
    bool whole = text && json_dumpb(value, text, size, REPORT_FORMAT) == size;
    json_decref(value);
    if (whole)
        text[size] = '\n';
    return reply_with(invocation, whole ? text : NULL, size + 1, MEDIA_JSON);
}

attn_status reply_text(struct invocation *invocation, struct bytes text, const char *media_type)
{
    char *copy = text.data ? invocation->caller->allocate(invocation->context, text.size) : NULL;
    if (copy)
        memcpy(copy, text.data, text.size);
    free(text.data);
    return reply_with(invocation, copy, text.size, media_type);
}

attn_status reply_ok(struct invocation *invocation)
{
    static const char text[] = "{\"status\":\"ok\"}\n";
    return reply_with(invocation, text, strlen(text), MEDIA_JSON);
}

attn_status reply_number(struct invocation *invocation, const char *key, int64_t number)
{
    char *text = invocation->reply.short_text;
    snprintf(text, sizeof invocation->reply.short_text, "{\"%s\":%" PRId64 "}\n", key, number);
    return reply_with(invocation, text, strlen(text), MEDIA_JSON);
}
