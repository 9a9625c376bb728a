#include "operations.h"

#include "proto/values.h"

#include <string.h>

enum { READS = HOLDS_CACHE | SLOW | TIMED, WRITES = READS | CHANGES };

const struct operation operations[] = {
    {ON_SERVICE, VERB_RUN, "attention", attend, SLOW, CALL_ATTENTION},
    {ON_CACHE, VERB_RUN, "attention", attend, SLOW | HOLDS_CACHE, CALL_CACHED},
    {ON_SERVICE, VERB_RUN, "diagnose", diagnose, SLOW, CALL_DIAGNOSIS},
    {ON_SERVICE, VERB_GET, "caches", list_caches, .traits = PAGED},
    {ON_CACHE, VERB_PUT, "", create_cache, .traits = JSON_BODY},
    {ON_CACHE, VERB_GET, "", describe_cache, .traits = PAGED},
    {ON_CACHE, VERB_DELETE, "", delete_cache, .traits = CHANGES},
    {ON_CACHE, VERB_RUN, "sequences", new_sequence, .traits = WRITES | JSON_BODY},
    {ON_SEQUENCE, VERB_RUN, "publish", publish_prefix, .traits = WRITES | JSON_BODY},
    {ON_SEQUENCE, VERB_RUN, "match", match_prefix, .traits = WRITES | JSON_BODY},
    {ON_SEQUENCE, VERB_RUN, "save", save_sequence, .traits = READS | JSON_BODY},
    {ON_SEQUENCE, VERB_RUN, "fork", fork_sequence, .traits = WRITES | JSON_BODY},
    {ON_SEQUENCE, VERB_GET, "", export_sequence, .traits = READS},
    {ON_SEQUENCE, VERB_PUT, "", import_sequence, .traits = WRITES},
    {ON_SEQUENCE, VERB_DELETE, "", delete_sequence, .traits = WRITES},
    {0},
};

const struct operation *operation_find(enum scope scope, enum verb verb, const char *name)
{
    for (const struct operation *operation = operations; operation->name; operation++)
        if (operation->scope == scope && operation->verb == verb &&
            strcmp(operation->name, name) == 0)
            return operation;
    return NULL;
}

static attn_status read_argument(struct invocation *invocation, struct argument argument,
                                 attn_error *error)
{
    static const struct option_field paging_fields[] = {
        {"limit", offsetof(struct paging, limit), OPTION_INTEGER, ANY_CALL, NULL},
        {"after", offsetof(struct paging, after), OPTION_TEXT, ANY_CALL, NULL},
        {0}};
    const struct operation *operation = invocation->operation;
    if (operation->call)
        return call_set_option(&invocation->call, argument.name, argument.text, error);
    if (operation->traits & PAGED) {
        TRY(option_set(&invocation->paging, paging_fields, argument.name, argument.text, error));
        if (invocation->paging.limit > 0)
            return ATTN_OK;
        return attn_fail(error, ATTN_INVALID, "limit", "limit is %.64s, but must be 1 or more",
                         argument.text);
    }
    if (!(operation->traits & TIMED) || strcmp(argument.name, "timeout_ms") != 0)
        return attn_fail(error, ATTN_INVALID, argument.name,
                         "unknown option '%.64s'; this operation takes %s", argument.name,
                         operation->traits & TIMED ? "only timeout_ms" : "no options");
    struct options options = options_default();
    TRY(option_set(&options, option_fields, argument.name, argument.text, error));
    invocation_start_clock(invocation, options.timeout_ms);
    return options_check(&options, error);
}

/* Arguments come last, so that they override the options in a call's body. */
static attn_status read_message(struct invocation *invocation, struct message message,
                                attn_error *error)
{
    const struct operation *operation = invocation->operation;
    if (operation->scope == ON_SEQUENCE)
        TRY(decode_sequence_id(message.sequence, "id", &invocation->sequence, error));
    if (operation->traits & JSON_BODY && message.body.size)
        TRY(parse_json(message.body.data, message.body.size, "the body", &invocation->json, error));
    if (operation->call && !invocation->call.kind)
        call_init(&invocation->call, operation->call);
    if (operation->call)
        TRY(call_decode(&invocation->call, message.framing, message.body, error));
    for (int i = 0; i < message.argument_count; i++)
        TRY(read_argument(invocation, message.arguments[i], error));
    return operation->call ? call_check_metadata(&invocation->call, error) : ATTN_OK;
}

attn_status operation_run(struct invocation *invocation, const struct operation *operation,
                          struct message message)
{
    invocation->operation = operation;
    invocation->on_caches = !operation->call;
    invocation->message = message;
    invocation->start_ns = now_ns();
    if (message.body.size && invocation->caller->charge)
        TRY(invocation_charge(invocation, decode_bound(message.framing, message.body)));
    invocation_start_clock(invocation, 0);
    if (operation->traits & HOLDS_CACHE)
        TRY(invocation_hold(invocation));
    int64_t start = now_ns();
    TRY(read_message(invocation, message, invocation->error));
    invocation->parse_ms = ms_since(start);
    if (operation->traits & TIMED)
        TRY(invocation_check_clock(invocation));
    TRY(operation->function(invocation, invocation->error));
    invocation->changed = operation->traits & CHANGES;
    return invocation->reply.media_type ? ATTN_OK : reply_ok(invocation);
}
