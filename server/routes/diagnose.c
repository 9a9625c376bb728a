/* The diagnosis route. */
#include "call.h"
#include "proto/diagnosis.h"
#include "routes.h"

attn_status serve_diagnosis(struct exchange *exchange)
{
    call_init(&exchange->held.call, CALL_DIAGNOSIS);
    TRY(plan_call(exchange));
    int64_t start = now_ns();
    attn_diagnosis diagnosis;
    TRY(attn_plan_diagnose(exchange->held.plan, &diagnosis, &exchange->error));
    const struct analysis *analysis = exchange->held.plan->analysis;
    attn_status status =
        exchange_prefers(exchange, "text/html", MEDIA_JSON)
            ? exchange_reply_text(exchange, encode_diagnosis_page(&diagnosis, analysis),
                                  "text/html; charset=utf-8")
            : exchange_reply_json(exchange,
                                  encode_diagnosis(&diagnosis, analysis,
                                                   exchange->record.ms[PARSE] + ms_since(start),
                                                   exchange->held.call.return_html));
    attn_diagnosis_free(&diagnosis);
    return status;
}
