/* The diagnosis route. */
#include "calls.h"
#include "proto/diagnosis.h"
#include "routes.h"

static attn_status answer(struct exchange *exchange, const struct call *call)
{
    (void)call;
    int64_t start = now_ns();
    attn_diagnosis diagnosis;
    TRY(attn_plan_diagnose(exchange->plan, &diagnosis, &exchange->error));
    attn_status status =
        exchange_prefers(exchange, "text/html", MEDIA_JSON)
            ? exchange_reply_text(exchange, encode_diagnosis_page(&diagnosis),
                                  "text/html; charset=utf-8")
            : exchange_reply_json(
                  exchange, encode_diagnosis(&diagnosis, exchange->parse_ms + ms_since(start)));
    attn_diagnosis_free(&diagnosis);
    return status;
}

attn_status serve_diagnosis(struct exchange *exchange)
{
    struct call call;
    call_init(&call, CALL_DIAGNOSIS);
    return serve_call(exchange, &call, answer);
}
