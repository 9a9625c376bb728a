/* Memory that is kept between uses, and allocated anew only when it must grow. */
#ifndef ATTN_BUFFER_H
#define ATTN_BUFFER_H

#include <stdlib.h>

/* Zeroed, it is empty. */
struct growing_buffer {
    void *data;
    size_t size;
};

/* At least `size` bytes with any content, or NULL. It at least doubles when it grows. */
static inline void *buffer_reserve(struct growing_buffer *buffer, size_t size)
{
    if (size > buffer->size || !buffer->data) {
        size = size > 2 * buffer->size ? size : 2 * buffer->size;
        free(buffer->data);
        buffer->data = malloc(size ? size : 1);
        buffer->size = buffer->data ? size : 0;
    }
    return buffer->data;
}

static inline void buffer_free(struct growing_buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct growing_buffer){0};
}

#endif
