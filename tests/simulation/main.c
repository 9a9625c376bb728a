/* Three replicas and a faulty bucket, in random histories that are checked against a model.
 *
 *   simulate COUNT [FIRST]   runs so many seeds, from 0 or FIRST on
 *   simulate --seed N        runs one, and prints all that happens */
#include "replica.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { ACTIONS = 12 }; /* of each replica */

static void live(int replica)
{
    for (int i = 0; i < ACTIONS; i++) {
        replica_act(replica);
        give_way();
    }
}

static void between(void)
{
    if (chance(0.06))
        world.now_ns += SECOND_NS / 10 * (chance(0.85) ? 1 + pick(30) : 100 + pick(300));
    if (chance(0.04))
        s3_land_a_write();
    int replica = pick(REPLICAS);
    if (store.fault_rate && chance(store.cut_off[replica] ? 0.3 : 0.02))
        store.cut_off[replica] ^= true;
}

static void read_and_sweep(int replica)
{
    replica_read_all(replica);
    replica_sweep(replica);
}

static void nothing(void)
{
}

/* The bucket heals, and all that was delayed lands. */
static void settle(void)
{
    store.fault_rate = 0;
    memset(store.cut_off, 0, sizeof store.cut_off);
    while (s3_land_a_write())
        continue;
    world.now_ns += 40 * SECOND_NS;
    world_run(read_and_sweep, nothing);
}

static void run_history(uint64_t seed)
{
    static const double fault_rates[] = {0, 0.03, 0.1, 0.25};
    world_reset(seed);
    s3_reset();
    store.fault_rate = RANDOM_PICK(&world.random, fault_rates);
    store.deletes_conditionally = chance(0.7);
    double sequence_ttl_s = chance(0.25) ? 20 : 0;
    model_reset(sequence_ttl_s);
    for (int replica = 0; replica < REPLICAS; replica++)
        replica_begin(replica, sequence_ttl_s);
    world_run(live, between);
    if (chance(0.1)) {
        while (s3_land_a_write())
            continue;
        world.now_ns += SECOND_NS * 86400 * 8;
        model_long_pause();
        world_run(live, between);
    }
    settle();
    replica_sweep(0);
    replica_sweep(0);
    model_check_bucket();
    for (int replica = 0; replica < REPLICAS; replica++)
        replica_end(replica);
}

static bool read_number(const char *text, uint64_t *number)
{
    char *end;
    *number = strtoull(text, &end, 10);
    return *text && !*end;
}

int main(int argc, char **argv)
{
    uint64_t first = 0, count = 1;
    world.verbose = argc == 3 && strcmp(argv[1], "--seed") == 0;
    if (argc < 2 || argc > 3 || !(world.verbose || read_number(argv[1], &count)) ||
        (argc == 3 && !read_number(argv[2], &first))) {
        fprintf(stderr, "usage: simulate COUNT [FIRST] | --seed N\n");
        return 2;
    }
    replicas_create();
    world.has_threads = false;
    for (uint64_t seed = first; seed < first + count; seed++)
        run_history(seed);
    world.has_threads = true;
    s3_reset();
    replicas_destroy();
    printf("simulation: %" PRIu64 " passed, 0 failed\n", count);
    return 0;
}
