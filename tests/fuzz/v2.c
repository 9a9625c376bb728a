/* v2 inference requests. The input is a model's name, a newline, JSON, and then maybe another
 * newline and the binary tensors. */
#include "proto/v2.h"
#include "harness.h"

#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const uint8_t *newline = memchr(data, '\n', size);
    if (!newline)
        return 0;
    size_t name_size = (size_t)(newline - data);
    char *model = strndup((const char *)data, name_size);
    struct bytes body = fuzz_copy(newline + 1, size - name_size - 1);
    const char *end = memchr(body.data, '\n', body.size);
    struct framing framing = {ENCODING_V2, end ? (size_t)(end + 1 - body.data) : ALL_TEXT};

    struct call call;
    attn_error error;
    call_init(&call, CALL_ATTENTION);
    if (v2_select_model(&call, model, &error) == ATTN_OK) {
        json_decref(v2_model_config(&call));
        fuzz_decode(fuzz_engine(size), &call, framing, body);
    }
    free(body.data);
    free(model);
    return 0;
}
