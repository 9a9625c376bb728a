/* Seeded random numbers for tests and benchmarks. */
#ifndef TESTS_RANDOM_H
#define TESTS_RANDOM_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

struct random {
    unsigned short state[3];
};

static inline double random_unit(struct random *random)
{
    return erand48(random->state);
}

static inline struct random random_seeded(uint64_t seed)
{
    seed = (seed + 1) * UINT64_C(0x9e3779b97f4a7c15);
    seed = (seed ^ seed >> 29) * UINT64_C(0xbf58476d1ce4e5b9);
    return (struct random){
        {(uint16_t)(seed >> 16), (uint16_t)(seed >> 32), (uint16_t)(seed >> 48)}};
}

/* From `low` to `high`, both included. */
static inline int64_t random_between(struct random *random, int64_t low, int64_t high)
{
    return low + (int64_t)(random_unit(random) * (double)(high - low + 1));
}

static inline bool random_chance(struct random *random, double chance)
{
    return random_unit(random) < chance;
}

static inline double random_normal(struct random *random)
{
    double radius = sqrt(-2 * log(1 - random_unit(random)));
    return radius * cos(2 * M_PI * random_unit(random));
}

#define RANDOM_PICK(random, array)                                                                 \
    (array)[random_between(random, 0, sizeof(array) / sizeof((array)[0]) - 1)]

#endif
