/* Memory for bodies and replies. A fresh large buffer costs a page fault for every page, which can
 * exceed the attention itself, so large buffers are kept for a short while and reused. */
#ifndef SERVER_BUFFERS_H
#define SERVER_BUFFERS_H

#include "core/base/base.h"

#include <pthread.h>

struct body_buffer {
    char *data; /* aligned to a cache line */
    size_t capacity;
};

enum { MAX_IDLE_BUFFERS = 64 };

struct buffers {
    pthread_mutex_t lock;
    struct idle_buffer {
        struct body_buffer buffer;
        int64_t since_ns;
    } idle[MAX_IDLE_BUFFERS]; /* oldest first */
    int count;
    size_t idle_bytes, most_idle_bytes;
};

#define BUFFERS_INIT(most)                                                                         \
    {                                                                                              \
        .lock = PTHREAD_MUTEX_INITIALIZER, .most_idle_bytes = (size_t)(most)                       \
    }

attn_status buffers_take(struct buffers *buffers, size_t size, struct body_buffer *buffer,
                         attn_error *error);

/* Empties `buffer`, which may be empty already. */
void buffers_give(struct buffers *buffers, struct body_buffer *buffer);

/* Frees the buffers that have been idle for this long. */
void buffers_trim(struct buffers *buffers, int64_t idle_ns);

#endif
