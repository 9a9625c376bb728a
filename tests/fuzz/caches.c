/* The service's operations. The input is messages, separated by "\n\n". The first makes a cache;
 * each other is tried as the body of every operation on that cache's sequence 0, and as a call. */
#include "harness.h"
#include "service/operations.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static char *allocate(void *reply, size_t size)
{
    free(*(char **)reply);
    return *(char **)reply = malloc(size);
}

static void run(struct service *service, const struct operation *operation, struct bytes body)
{
    static const struct caller fuzzer = {.allocate = allocate};
    struct invocation invocation;
    char *reply = NULL;
    attn_error error = {0};
    invocation_init(&invocation, service, &fuzzer, &reply, &error);
    attn_status status =
        operation_run(&invocation, operation, (struct message){"c", "0", .body = body});
    assert(status == ATTN_OK ? invocation.reply.body.size > 0 : error.message[0] != '\0');
    invocation_end(&invocation, status == ATTN_OK);
    free(reply);
}

static void apply(struct service *service, struct bytes body)
{
    struct named_cache *held;
    if (registry_hold(&service->registry, "c", &(struct control){0}, &held, &(attn_error){0})) {
        run(service, operation_find(ON_CACHE, VERB_PUT, ""), body);
        return;
    }
    fuzz_body(service->engine, held->cache, body); /* which bounds the work */
    for (const struct operation *operation = operations; operation->name; operation++)
        if (operation->scope == ON_SEQUENCE && operation->verb != VERB_DELETE)
            run(service, operation, body);
    run(service, operation_find(ON_CACHE, VERB_GET, ""), body);
    registry_release(&service->registry, held, true);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct service service;
    attn_error error;
    if (service_open(&service, fuzz_engine(size), (struct service_limits){0},
                     &(struct storage_settings){0}, &error) != ATTN_OK)
        abort();
    for (size_t at = 0; at < size;) {
        const uint8_t *end = memmem(data + at, size - at, "\n\n", 2);
        struct bytes message = fuzz_copy(data + at, end ? (size_t)(end - data) - at : size - at);
        apply(&service, message);
        at += message.size + 2;
        free(message.data);
    }
    service_close(&service, &error);
    assert(attn_engine_describe(service.engine).cache_bytes == 0);
    return 0;
}
