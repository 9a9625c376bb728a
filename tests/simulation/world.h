/* All that a history depends on: one stream of random numbers, a clock, and who runs next. The
 * linker puts these in place of the system's clocks, entropy and threads, so the code under test is
 * the server's own, and a seed gives the same history every time. */
#ifndef SIMULATION_WORLD_H
#define SIMULATION_WORLD_H

#include "storage/base/common.h"
#include "tests/random.h"

enum { REPLICAS = 3, NOBODY = -1 };

extern struct world {
    uint64_t seed;
    struct random random;
    int64_t now_ns;
    int running; /* the replica, or NOBODY */
    bool verbose;
    bool has_threads; /* otherwise none starts, and the history calls what they would */
} world;

void world_reset(uint64_t seed);

static inline bool chance(double probability)
{
    return random_chance(&world.random, probability);
}

static inline int pick(int count)
{
    return (int)random_between(&world.random, 0, count - 1);
}

/* Runs `life` for each replica, and `between` whenever one of them gives way. */
void world_run(void (*life)(int replica), void (*between)(void));

/* Lets time pass, and perhaps another replica run. */
void give_way(void);

void trace(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Ends the program, and says how to replay the history. */
_Noreturn void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
