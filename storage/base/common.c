#include "common.h"

#include <err.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#define QUIET_NS (10 * SECOND_NS) /* between lines of the log */

uint64_t seeded_checksum(const void *data, size_t size, uint64_t seed)
{
    return XXH3_64bits_withSeed(data, size, seed);
}

uint64_t checksum(const void *data, size_t size)
{
    return seeded_checksum(data, size, 0);
}

uint64_t random_id(void)
{
    uint64_t id;
    if (getentropy(&id, sizeof id) != 0) /* only on kernels before 3.17 */
        abort();
    return id | UINT64_C(1) << 63;
}

int64_t wall_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * SECOND_NS + now.tv_nsec;
}

void report_failure(struct storage_counters *counters, const attn_error *error)
{
    int64_t logged = counters->logged_ns, now = now_ns();
    counters->failures++;
    if ((!logged || now - logged >= QUIET_NS) &&
        atomic_compare_exchange_strong(&counters->logged_ns, &logged, now))
        warnx("warning: %s", error->message);
}

attn_status report_damage(struct storage_counters *counters, const char *cache, int64_t id,
                          const char *cause, attn_error *error)
{
    if (id < 0)
        attn_fail(error, ATTN_DAMAGED, NULL, "a prefix of cache '%s' is damaged: %s", cache, cause);
    else
        attn_fail(error, ATTN_DAMAGED, NULL,
                  "sequence %" PRId64
                  " of cache '%s' is damaged: %s; delete it, or import it again",
                  id, cache, cause);
    counters->damaged++;
    report_failure(counters, error);
    return ATTN_DAMAGED;
}
