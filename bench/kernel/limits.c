#include "limits.h"

#include "core/runtime/cpu.h"
#include "limits/probe.h"

#include <err.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20, ROUNDS = 4000000 };

void *resident_alloc(size_t bytes)
{
    bytes = (size_t)round_up((int64_t)bytes, HUGE_PAGE);
    void *data = aligned_alloc(HUGE_PAGE, bytes);
    if (!data)
        errx(1, "out of memory");
    madvise(data, bytes, MADV_HUGEPAGE);
    return memset(data, 1, bytes);
}

static const struct {
    enum limit limit;
    unsigned feature;
    const struct probe *probe;
} probes[] = {
/* fastest first */
#if defined(__x86_64__)
    {LIMIT_BF16, CPU_AMX, &probe_amx},      {LIMIT_BF16, CPU_AVX512_BF16, &probe_avx512_bf16},
    {LIMIT_F32, CPU_AVX512, &probe_avx512}, {LIMIT_F32, CPU_AVX2, &probe_avx2},
    {LIMIT_AVX2, CPU_AVX2, &probe_avx2},
#elif defined(__aarch64__)
    {LIMIT_F32, CPU_NEON, &probe_neon},
#endif
    {LIMIT_F32, 0, &probe_portable},
};

static const struct probe *probe_for(enum limit limit)
{
    for (size_t i = 0; i < COUNT(probes); i++)
        if (probes[i].limit == (limit == LIMIT_MEMORY ? LIMIT_F32 : limit) &&
            !(probes[i].feature & ~cpu_probe()->features))
            return probes[i].probe;
    return NULL;
}

struct share {
    pthread_t thread;
    int number;
    const struct probe *probe;
    const char *data; /* NULL for arithmetic */
    size_t bytes;
    pthread_barrier_t *start;
    double rate;
};

/* A trial is too short to wait for the scheduler to spread new threads. */
static void pin(int number)
{
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) != 0)
        return;
    number %= CPU_COUNT(&cpus);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus) && number-- != 0)
            CPU_CLR(cpu, &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
}

static void *run_share(void *argument)
{
    struct share *share = argument;
    pin(share->number);
    pthread_barrier_wait(share->start);
    int64_t start = now_ns();
    double work = (double)share->bytes;
    if (share->data)
        share->probe->read(share->data, share->bytes);
    else
        work = share->probe->arithmetic(ROUNDS);
    share->rate = work / (ms_since(start) * 1e-3);
    return NULL;
}

double limit_trial(enum limit limit, int threads)
{
    static char *memory;
    static struct share shares[ATTN_MAX_THREADS];
    const struct probe *probe = probe_for(limit);
    if (!probe)
        return 0;
    if (limit == LIMIT_MEMORY && !memory)
        memory = resident_alloc(BEYOND_CACHE_BYTES);
    size_t bytes = BEYOND_CACHE_BYTES / (size_t)threads / CACHE_LINE * CACHE_LINE;
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, (unsigned)threads);
    for (int t = 0; t < threads; t++) {
        shares[t] = (struct share){.number = t, .probe = probe, .bytes = bytes, .start = &start};
        if (limit == LIMIT_MEMORY)
            shares[t].data = memory + (size_t)t * bytes;
        if (pthread_create(&shares[t].thread, NULL, run_share, &shares[t]) != 0)
            errx(1, "could not start a thread");
    }
    double rate = 0;
    for (int t = 0; t < threads; t++) {
        pthread_join(shares[t].thread, NULL);
        rate += shares[t].rate;
    }
    pthread_barrier_destroy(&start);
    return rate;
}
