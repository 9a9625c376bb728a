/* The routes of the Open Inference Protocol. */
#include "proto/v2.h"
#include "routes.h"

#include <string.h>

_Static_assert((int)V2_MAX_MODEL_NAME <= (int)MAX_NAME_LENGTH, "a name that is too long must show");

/* Begins a call to the model, and any version, in the path. */
static attn_status select_model(struct exchange *exchange)
{
    const char *version = exchange->in.parts[1];
    call_init(&exchange->invocation.call, CALL_ATTENTION);
    TRY(v2_select_model(&exchange->invocation.call, exchange->in.parts[0], &exchange->error));
    if (*version && strcmp(version, V2_MODEL_VERSION) != 0)
        return attn_fail(&exchange->error, ATTN_NOT_FOUND, NULL,
                         "there is no version '%.64s'; each model has version " V2_MODEL_VERSION,
                         version);
    return ATTN_OK;
}

attn_status serve_v2_server(struct exchange *exchange)
{
    return reply_json(&exchange->invocation, v2_server_metadata());
}

attn_status serve_v2_live(struct exchange *exchange)
{
    return reply_json(&exchange->invocation, json_pack("{sb}", "live", true));
}

attn_status serve_v2_ready(struct exchange *exchange)
{
    TRY(admission_ready(&exchange->server->admission, &exchange->error));
    return reply_json(&exchange->invocation, json_pack("{sb}", "ready", true));
}

attn_status serve_model_ready(struct exchange *exchange)
{
    TRY(select_model(exchange));
    TRY(admission_ready(&exchange->server->admission, &exchange->error));
    return reply_json(
        &exchange->invocation,
        json_pack("{ss sb}", "name", exchange->invocation.call.v2.model, "ready", true));
}

attn_status serve_model_metadata(struct exchange *exchange)
{
    TRY(select_model(exchange));
    return reply_json(&exchange->invocation, v2_model_metadata(&exchange->invocation.call));
}

attn_status serve_model_config(struct exchange *exchange)
{
    TRY(select_model(exchange));
    return reply_json(&exchange->invocation, v2_model_config(&exchange->invocation.call));
}

attn_status serve_inference(struct exchange *exchange)
{
    TRY(select_model(exchange));
    return run_operation(exchange, operation_find(ON_SERVICE, VERB_RUN, "attention"));
}
