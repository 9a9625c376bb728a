/* Checksums, random names, the calendar, and how storage reports trouble. */
#ifndef STORAGE_COMMON_H
#define STORAGE_COMMON_H

#include "core/base/base.h"

#include <math.h>
#include <stdatomic.h>

#define SECOND_NS INT64_C(1000000000)

struct storage_counters {
    _Atomic int64_t spills, loads, bytes_written, bytes_read, evictions, damaged, failures, uploads,
        downloads, bytes_uploaded;
    _Atomic int64_t logged_ns;
};

uint64_t checksum(const void *data, size_t size);
uint64_t seeded_checksum(const void *data, size_t size, uint64_t seed);

/* Its top bit is set, so it is neither 0 nor MIGRATED. */
uint64_t random_id(void);

/* Nanoseconds since 1970. */
int64_t wall_ns(void);

static inline int64_t wall_of(int64_t monotonic_ns)
{
    return monotonic_ns + (wall_ns() - now_ns());
}

static inline int64_t monotonic_of(int64_t wall)
{
    return wall - (wall_ns() - now_ns());
}

/* At most 73 years, so that it can be added to a time. */
static inline int64_t duration_ns(double seconds)
{
    return (int64_t)fmin(seconds * 1e9, 0x1p61);
}

/* Counts and logs a failure that no request will report. */
void report_failure(struct storage_counters *counters, const attn_error *error);

/* Counts and logs it, and returns ATTN_DAMAGED. A negative id stands for a prefix. */
attn_status report_damage(struct storage_counters *counters, const char *cache, int64_t id,
                          const char *cause, attn_error *error);

/* For work in which many a failure is an answer: the caller's error is set only by the last. */
static inline attn_status conclude(attn_status status, const attn_error *last, attn_error *error)
{
    if (status != ATTN_OK)
        *error = *last;
    return status;
}

#endif
