#include "buffers.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    LEAST_MAPPED = 128 << 10, /* malloc serves smaller ones well */
    HUGE_PAGE = 2 << 20,
};

static void release(struct body_buffer buffer)
{
    if (buffer.capacity < LEAST_MAPPED)
        free(buffer.data);
    else
        munmap(buffer.data, buffer.capacity);
}

static struct body_buffer allocate(size_t size)
{
    if (size < LEAST_MAPPED)
        return (struct body_buffer){aligned_alloc(CACHE_LINE, size), size};
    size = (size_t)round_up((int64_t)size, size < HUGE_PAGE ? LEAST_MAPPED : HUGE_PAGE);
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return (struct body_buffer){0};
    madvise(data, size, MADV_HUGEPAGE);
    return (struct body_buffer){data, size};
}

static struct body_buffer withdraw(struct buffers *buffers, int index)
{
    struct body_buffer buffer = buffers->idle[index].buffer;
    buffers->idle_bytes -= buffer.capacity;
    buffers->count--;
    memmove(&buffers->idle[index], &buffers->idle[index + 1],
            (size_t)(buffers->count - index) * sizeof *buffers->idle);
    return buffer;
}

/* Frees the oldest idle buffer, with the lock let go meanwhile. Returns its size. */
static size_t evict(struct buffers *buffers)
{
    struct body_buffer oldest = withdraw(buffers, 0);
    pthread_mutex_unlock(&buffers->lock);
    release(oldest);
    pthread_mutex_lock(&buffers->lock);
    return oldest.capacity;
}

/* The smallest idle buffer that fits without much waste. Failing that, frees as much as is about
 * to be allocated, so that idle buffers never raise the peak. */
static struct body_buffer reuse(struct buffers *buffers, size_t size)
{
    struct body_buffer found = {0};
    int best = -1;
    size_t most = size + size / 4 + (size < HUGE_PAGE ? LEAST_MAPPED : HUGE_PAGE);
    pthread_mutex_lock(&buffers->lock);
    for (int i = 0; i < buffers->count; i++)
        if (buffers->idle[i].buffer.capacity >= size && buffers->idle[i].buffer.capacity <= most) {
            best = i;
            most = buffers->idle[i].buffer.capacity;
        }
    if (best >= 0)
        found = withdraw(buffers, best);
    for (size_t freed = 0; best < 0 && size >= HUGE_PAGE && buffers->count && freed < size;)
        freed += evict(buffers);
    pthread_mutex_unlock(&buffers->lock);
    return found;
}

attn_status buffers_take(struct buffers *buffers, size_t size, struct body_buffer *buffer,
                         attn_error *error)
{
    size = (size_t)round_up((int64_t)size, CACHE_LINE);
    *buffer = size < LEAST_MAPPED ? (struct body_buffer){0} : reuse(buffers, size);
    if (!buffer->data)
        *buffer = allocate(size);
    return buffer->data ? ATTN_OK : out_of_memory(error);
}

void buffers_give(struct buffers *buffers, struct body_buffer *buffer)
{
    if (buffer->capacity < LEAST_MAPPED || buffer->capacity > buffers->most_idle_bytes) {
        release(*buffer);
    } else {
        pthread_mutex_lock(&buffers->lock);
        while (buffers->count == MAX_IDLE_BUFFERS ||
               buffers->idle_bytes + buffer->capacity > buffers->most_idle_bytes)
            evict(buffers);
        buffers->idle[buffers->count++] = (struct idle_buffer){*buffer, now_ns()};
        buffers->idle_bytes += buffer->capacity;
        pthread_mutex_unlock(&buffers->lock);
    }
    *buffer = (struct body_buffer){0};
}

void buffers_trim(struct buffers *buffers, int64_t idle_ns)
{
    pthread_mutex_lock(&buffers->lock);
    while (buffers->count && now_ns() - buffers->idle[0].since_ns >= idle_ns)
        evict(buffers);
    pthread_mutex_unlock(&buffers->lock);
}
