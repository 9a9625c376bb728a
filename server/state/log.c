#include "log.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum {
    GATHER_US = 2000, /* so that a busy server's lines share a wake-up and a system call */
    LAST_WAIT_S = 1,
};

static void write_all(struct log *log, const char *text, size_t size)
{
    const char *end = text + size;
    while (text < end) {
        ssize_t written = write(STDERR_FILENO, text, (size_t)(end - text));
        if (written > 0)
            text += written;
        else if (errno == EAGAIN)
            poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        else if (errno != EINTR)
            break;
    }
    for (; text < end; text++)
        log->dropped += *text == '\n';
}

static void *write_lines(void *context)
{
    struct log *log = context;
    pthread_mutex_lock(&log->lock);
    while (log->size || !log->stopping) {
        if (!log->size) {
            pthread_cond_wait(&log->filled, &log->lock);
            continue;
        }
        const char *text = log->buffers[log->filling];
        size_t size = log->size;
        log->filling ^= 1;
        log->size = 0;
        pthread_mutex_unlock(&log->lock);
        write_all(log, text, size);
        usleep(GATHER_US);
        pthread_mutex_lock(&log->lock);
    }
    pthread_mutex_unlock(&log->lock);
    return NULL;
}

attn_status log_start(struct log *log, attn_error *error)
{
    pthread_mutex_init(&log->lock, NULL);
    pthread_cond_init(&log->filled, NULL);
    return pthread_create(&log->thread, NULL, write_lines, log) == 0 ? ATTN_OK
                                                                     : out_of_memory(error);
}

void log_line(struct log *log, const char *line, size_t size)
{
    pthread_mutex_lock(&log->lock);
    if (size <= LOG_BUFFER_BYTES - log->size) {
        memcpy(log->buffers[log->filling] + log->size, line, size);
        log->size += size;
        pthread_cond_signal(&log->filled);
    } else {
        log->dropped++;
    }
    pthread_mutex_unlock(&log->lock);
}

void log_stop(struct log *log)
{
    pthread_mutex_lock(&log->lock);
    log->stopping = true;
    pthread_cond_signal(&log->filled);
    pthread_mutex_unlock(&log->lock);
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += LAST_WAIT_S;
    if (pthread_timedjoin_np(log->thread, NULL, &until) != 0)
        pthread_detach(log->thread);
}
