/* The operations on tensors: attention, with a cache and without, and diagnosis. */
#include "operations.h"
#include "proto/diagnosis.h"

static bool prefers(const struct invocation *invocation, const char *a, const char *b)
{
    return invocation->caller->prefers && invocation->caller->prefers(invocation->context, a, b);
}

static enum encoding reply_encoding(const struct invocation *invocation)
{
    enum encoding given = invocation->call.encoding;
    if (given == ENCODING_V2)
        return given;
    if (prefers(invocation, MEDIA_JSON, MEDIA_SAFETENSORS))
        return ENCODING_JSON;
    return prefers(invocation, MEDIA_SAFETENSORS, MEDIA_JSON) ? ENCODING_SAFETENSORS : given;
}

attn_status attend(struct invocation *invocation, attn_error *error)
{
    TRY(invocation_plan(invocation));
    attn_plan *plan = invocation->plan;
    struct reply reply;
    char *buffer;
    size_t size = reply_plan(&reply, &invocation->call, &plan->control, reply_encoding(invocation),
                             &plan->outputs);
    TRY(reply_reserve(invocation, size, &buffer));
    reply_place(&reply, &plan->outputs, buffer);

    TRY(attn_plan_execute(plan, error));
    report_metrics(&invocation->reply.metrics, &plan->metrics, invocation->parse_ms);
    invocation->reply.body = reply_finish(&reply, buffer, invocation->reply.metrics.text);
    if (plan->cached.transaction.lock.writes.count)
        control_confirm(&plan->control);
    TRY(control_explain(&plan->control, plan->control.status, error));
    bool binary_v2 = reply.encoding == ENCODING_V2 && reply.raw_size;
    invocation->reply.text_size = binary_v2 ? invocation->reply.body.size - reply.raw_size : 0;
    invocation->reply.media_type = binary_v2 ? "application/octet-stream"
                                   : reply.encoding == ENCODING_SAFETENSORS ? MEDIA_SAFETENSORS
                                                                            : MEDIA_JSON;
    return ATTN_OK;
}

attn_status diagnose(struct invocation *invocation, attn_error *error)
{
    TRY(invocation_plan(invocation));
    int64_t start = now_ns();
    attn_diagnosis diagnosis;
    TRY(attn_plan_diagnose(invocation->plan, &diagnosis, error));
    const struct analysis *analysis = invocation->plan->analysis;
    double total_ms = invocation->parse_ms + ms_since(start);
    attn_status status =
        prefers(invocation, "text/html", MEDIA_JSON)
            ? reply_text(invocation, encode_diagnosis_page(&diagnosis, analysis),
                         "text/html; charset=utf-8")
            : reply_json(invocation, encode_diagnosis(&diagnosis, analysis, total_ms,
                                                      invocation->call.return_html));
    attn_diagnosis_free(&diagnosis);
    return status;
}
