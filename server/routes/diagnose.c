/* The diagnosis route. */
#include "call.h"
#include "proto/diagnosis.h"
#include "routes.h"

static json_t *as_json(const attn_diagnosis *diagnosis, double total_ms, bool with_page)
{
    json_t *report = encode_diagnosis(diagnosis, total_ms);
    if (!with_page)
        return report;
    struct bytes page = encode_diagnosis_page(diagnosis);
    int failed = json_object_set_new(report, "html", json_stringn(page.data, page.size));
    free(page.data);
    if (failed)
        json_decref(report);
    return failed ? NULL : report;
}

attn_status serve_diagnosis(struct exchange *exchange)
{
    call_init(&exchange->held.call, CALL_DIAGNOSIS);
    TRY(plan_call(exchange));
    int64_t start = now_ns();
    attn_diagnosis diagnosis;
    TRY(attn_plan_diagnose(exchange->held.plan, &diagnosis, &exchange->error));
    attn_status status =
        exchange_prefers(exchange, "text/html", MEDIA_JSON)
            ? exchange_reply_text(exchange, encode_diagnosis_page(&diagnosis),
                                  "text/html; charset=utf-8")
            : exchange_reply_json(exchange,
                                  as_json(&diagnosis, exchange->record.ms[PARSE] + ms_since(start),
                                          exchange->held.call.return_html));
    attn_diagnosis_free(&diagnosis);
    return status;
}
