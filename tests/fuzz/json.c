/* JSON requests, from their bytes to the reply. */
#include "harness.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct bytes body = fuzz_copy(data, size);
    fuzz_body(fuzz_engine(size), NULL, body);
    free(body.data);
    return 0;
}
