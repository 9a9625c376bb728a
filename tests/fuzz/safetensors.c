/* Binary requests. The input is a header, a newline, and the tensors' bytes; the header's length is
 * supplied, so that mutations which change it still parse. Without a newline it is taken as it is.
 */
#include "harness.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const uint8_t *newline = memchr(data, '\n', size);
    size_t prefix = newline ? sizeof(uint64_t) : 0;
    struct bytes body = {malloc(prefix + size + !size), prefix + size};
    memcpy(body.data, &(uint64_t){newline ? (uint64_t)(newline - data) + 1 : 0}, prefix);
    memcpy(body.data + prefix, data, size);
    fuzz_body(fuzz_engine(size), NULL, body);
    free(body.data);
    return 0;
}
