/* Lines for standard error. A thread of its own writes them, so that no request waits for a reader.
 * Lines that do not fit its buffer are dropped, and counted. */
#ifndef SERVER_LOG_H
#define SERVER_LOG_H

#include "core/base/base.h"

#include <pthread.h>

enum { LOG_BUFFER_BYTES = 1 << 20 };

struct log {
    pthread_mutex_t lock;
    pthread_cond_t filled;
    pthread_t thread;
    char buffers[2][LOG_BUFFER_BYTES]; /* one fills while the other is written */
    int filling;
    size_t size;
    bool stopping;
    _Atomic int64_t dropped;
};

attn_status log_start(struct log *log, attn_error *error);

/* The line ends with its line break. */
void log_line(struct log *log, const char *line, size_t size);

/* Writes what is left, unless that takes more than a moment. */
void log_stop(struct log *log);

#endif
