/* The cache's decoders and operations. The input is messages, separated by "\n\n". The first is a
 * geometry; each other is tried as a fork, as an exported sequence, as a prompt and as an attention
 * call. */
#include "proto/caches.h"
#include "core/plan/engine.h"
#include "harness.h"
#include "proto/sequence_file.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static void apply(attn_engine *engine, attn_cache *cache, struct bytes message)
{
    attn_fork fork = {0};
    attn_sequence_data sequence;
    struct prompt_request request = {0};
    attn_error error;
    if (decode_fork(message, &fork, &error) == ATTN_OK)
        attn_cache_fork(cache, &fork, &error);
    else if (sequence_file_read(message, &sequence, &error) == ATTN_OK)
        attn_cache_import(cache, 0, &sequence, &error);
    else if (decode_prompt(message, true, &request, &error) != ATTN_OK)
        fuzz_body(engine, cache, message);
    else if (request.replace)
        prefix_match(cache, 0, &request.prompt, true, &(int64_t){0}, &(struct control){0}, &error);
    else
        prefix_publish(cache, 0, &request.prompt, &(struct control){0}, &error);
    prompt_request_free(&request);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    attn_engine *engine = fuzz_engine(size);
    attn_cache *cache = NULL;
    for (size_t at = 0; at < size;) {
        const uint8_t *end = memmem(data + at, size - at, "\n\n", 2);
        struct bytes message = fuzz_copy(data + at, end ? (size_t)(end - data) - at : size - at);
        struct cache_request request = {0};
        attn_error error;
        if (cache)
            apply(engine, cache, message);
        else if (decode_cache(message, &request, &error) == ATTN_OK)
            cache_create(&engine->page_pool, request.config, &cache, &error);
        free(request.config);
        at += message.size + 2;
        free(message.data);
    }
    attn_cache_destroy(cache);
    assert(attn_engine_describe(engine).cache_bytes == 0);
    return 0;
}
