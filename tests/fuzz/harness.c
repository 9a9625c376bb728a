#include "harness.h"

#include "core/api/engine.h"
#include "core/plan/plan.h"
#include "proto/diagnosis.h"
#include "proto/report.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

attn_engine *fuzz_engine(size_t choice)
{
    static attn_engine *engines[4];
    static size_t count;
    attn_error error;
    for (const char *name; count < COUNT(engines) && (name = attn_backend_name((int)count));
         count++)
        if (engine_open(&(struct engine_config){2, name, 8 << 20}, &engines[count], &error) !=
            ATTN_OK)
            abort();
    assert(count > 0);
    return engines[choice % count];
}

struct bytes fuzz_copy(const uint8_t *data, size_t size)
{
    return (struct bytes){memcpy(malloc(size + !size), data, size), size};
}

static void run(attn_plan *plan, const struct call *call)
{
    struct reply reply;
    size_t size = reply_plan(&reply, call, &plan->control, call->encoding, &plan->outputs);
    if (size > 1 << 22)
        return;
    char *buffer = malloc(size);
    attn_error error;
    reply_place(&reply, &plan->outputs, buffer);
    if (attn_plan_execute(plan, &error) == ATTN_OK) {
        struct metrics_text text;
        report_metrics(&text, &plan->metrics, 0);
        json_t *parsed = json_loads(text.text, 0, NULL);
        struct bytes body = reply_finish(&reply, buffer, text.text);
        assert(parsed && (plan->control.status != ATTN_OK ||
                          (body.data >= buffer && body.data + body.size <= buffer + size)));
        json_decref(parsed);
        attn_plan_commit(plan);
    }
    free(buffer);
}

static void diagnose(attn_plan *plan)
{
    attn_diagnosis diagnosis;
    attn_error error;
    if (attn_plan_diagnose(plan, &diagnosis, &error) != ATTN_OK)
        return;
    json_t *encoded = encode_diagnosis(&diagnosis, plan->analysis, 0, false);
    assert(encoded && diagnosis.passed == (diagnosis.cause_count == 0));
    json_decref(encoded);
    free(encode_diagnosis_page(&diagnosis, plan->analysis).data);
    attn_diagnosis_free(&diagnosis);
}

void fuzz_call(attn_engine *engine, const struct call *call)
{
    attn_plan *plan;
    attn_error error;
    if (plan_create(engine, &call->request, &plan, &error) != ATTN_OK)
        return;
    attn_demand demand = attn_plan_demand(plan);
    if (demand.flops < 1e8 && demand.bytes < 1e8)
        call->request.candidate.dtype ? diagnose(plan) : run(plan, call);
    attn_plan_destroy(plan);
}

void fuzz_decode(attn_engine *engine, struct call *call, struct framing framing, struct bytes body)
{
    attn_error error;
    if (call_decode(call, framing, body, &error) == ATTN_OK) {
        fuzz_call(engine, call);
    } else {
        json_t *report = report_error(&error, "invalid_request");
        assert(report && error.message[0]);
        json_decref(report);
    }
    call_free(call);
}

void fuzz_body(attn_engine *engine, attn_cache *cache, struct bytes body)
{
    struct call call;
    call_init(&call, cache ? CALL_CACHED : CALL_DIAGNOSIS);
    call.request.cache = cache;
    fuzz_decode(engine, &call, framing_detect(body), body);
}
