#include "world.h"

#include "core/runtime/mutex.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#define BOOT_NS  (1000 * SECOND_NS)
#define EPOCH_NS (1700000000 * SECOND_NS)

enum { STACK_BYTES = 512 << 10 };

struct world world = {.now_ns = BOOT_NS, .running = NOBODY, .has_threads = true};

static ucontext_t scheduler, contexts[REPLICAS];
static void (*life_of)(int replica);
static bool finished[REPLICAS];

void world_reset(uint64_t seed)
{
    world.seed = seed;
    world.random = random_seeded(seed);
    world.now_ns = BOOT_NS;
}

static void live(void)
{
    life_of(world.running);
    finished[world.running] = true;
}

static void start(ucontext_t *context, char *stack)
{
    getcontext(context);
    context->uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    context->uc_link = &scheduler;
    makecontext(context, live, 0);
}

static bool resume(int replica)
{
    world.running = replica;
    swapcontext(&scheduler, &contexts[replica]);
    world.running = NOBODY;
    return finished[replica];
}

void world_run(void (*life)(int replica), void (*between)(void))
{
    static char stacks[REPLICAS][STACK_BYTES];
    life_of = life;
    for (int replica = 0; replica < REPLICAS; replica++) {
        start(&contexts[replica], stacks[replica]);
        finished[replica] = false;
    }
    for (int left = REPLICAS; left > 0;) {
        int replica = pick(REPLICAS);
        if (finished[replica])
            continue;
        between();
        left -= resume(replica);
    }
}

void give_way(void)
{
    world.now_ns += SECOND_NS / 1000;
    if (world.running == NOBODY || chance(0.6))
        return;
#ifdef ATTN_CHECK_LOCKS
    unsigned held = held_ranks;
    held_ranks = 0;
#endif
    swapcontext(&contexts[world.running], &scheduler);
#ifdef ATTN_CHECK_LOCKS
    held_ranks = held;
#endif
}

__attribute__((format(printf, 1, 0))) static void print(const char *format, va_list arguments)
{
    printf("%9.3f %c ", (double)(world.now_ns - BOOT_NS) * 1e-9,
           world.running == NOBODY ? '-' : 'A' + world.running);
    vprintf(format, arguments);
    putchar('\n');
}

void trace(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (world.verbose)
        print(format, arguments);
    va_end(arguments);
}

void violation(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print(format, arguments);
    va_end(arguments);
    printf("Seed %" PRIu64 " fails. To replay it: make test-simulation ARGS='--seed %" PRIu64 "'\n",
           world.seed, world.seed);
    exit(EXIT_FAILURE);
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*): the linker's names
#pragma GCC diagnostic ignored "-Wmissing-prototypes"

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    int64_t ns = (world.now_ns += 100) + (clock == CLOCK_REALTIME ? EPOCH_NS : 0);
    *time = (struct timespec){ns / SECOND_NS, ns % SECOND_NS};
    return 0;
}

int __wrap_getentropy(void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((unsigned char *)bytes)[i] = (unsigned char)pick(256);
    return 0;
}

__attribute__((format(printf, 1, 2))) void __wrap_warnx(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (world.verbose)
        print(format, arguments);
    va_end(arguments);
}

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __real_pthread_join(pthread_t, void **);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *context)
{
    return world.has_threads ? __real_pthread_create(thread, attributes, run, context) : 0;
}

int __wrap_pthread_join(pthread_t thread, void **result)
{
    return world.has_threads ? __real_pthread_join(thread, result) : 0;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl*)
