/* The diagnosis route. */
#include "calls.h"
#include "proto/diagnosis.h"
#include "routes.h"

#include <stdlib.h>
#include <string.h>

static attn_status reply_with_page(struct exchange *exchange, const attn_diagnosis *diagnosis)
{
    struct bytes page = encode_diagnosis_page(diagnosis);
    attn_status status =
        page.data ? exchange_reserve_reply(exchange, page.size) : out_of_memory(&exchange->error);
    if (status == ATTN_OK) {
        exchange->reply =
            (struct bytes){memcpy(exchange->reply_buffer.data, page.data, page.size), page.size};
        exchange->media_type = "text/html; charset=utf-8";
    }
    free(page.data);
    return status;
}

static attn_status answer(struct exchange *exchange, const struct call *call, attn_plan *plan,
                          double parse_ms)
{
    (void)call;
    int64_t start = now_ns();
    attn_diagnosis diagnosis;
    TRY(attn_plan_diagnose(plan, &diagnosis, &exchange->error));
    attn_status status =
        exchange_prefers(exchange, "text/html", MEDIA_JSON)
            ? reply_with_page(exchange, &diagnosis)
            : exchange_reply_json(exchange,
                                  encode_diagnosis(&diagnosis, parse_ms + ms_since(start)));
    attn_diagnosis_free(&diagnosis);
    return status;
}

attn_status serve_diagnosis(struct exchange *exchange)
{
    return serve_call(exchange, CALL_DIAGNOSIS, answer);
}
