/* The kernel benchmark. Each argument picks the rows whose label contains it.
 *
 * Rows come in groups whose members take turns, with a trial of the machine's limit after each
 * round, so that drift in the machine's speed falls on all alike. Every figure is a median. */
#include "core/api/engine.h"
#include "core/runtime/cpu.h"
#include "limits.h"
#include "scaling.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_ROWS = 8, LEAST_ROUNDS = 7, MOST_ROUNDS = 64, GROUP_MS = 2000, VERIFY_ROUNDS = 3 };

#define BERT                                                                                       \
    {                                                                                              \
        8, 12, 12, 512, 512, 64, 64, false                                                         \
    }
#define PHI2                                                                                       \
    {                                                                                              \
        1, 32, 32, 2048, 2048, 80, 80, true                                                        \
    }
#define LLAMA                                                                                      \
    {                                                                                              \
        1, 32, 8, 4096, 4096, 128, 128, true                                                       \
    }
#define DECODE_32K                                                                                 \
    {                                                                                              \
        1, 32, 8, 1, 32768, 128, 128, false                                                        \
    }
#define DECODE_B16                                                                                 \
    {                                                                                              \
        16, 32, 8, 1, 4096, 128, 128, false                                                        \
    }

struct row {
    const char *name;
    struct variant variant;
};

/* The first row of a group is the one that the others are compared with. */
static const struct row plain[] = {{"", {0}}, {0}};
static const struct row backends[] = {
    {"", {0}}, {"avx2", {.backend = "avx2"}}, {"openblas", {.backend = "openblas"}}, {0}};
static const struct row threads[] = {{"openblas 1 thread", {.backend = "openblas", .threads = 1}},
                                     {"openblas 2 threads", {.backend = "openblas", .threads = 2}},
                                     {"1 thread", {.threads = 1}},
                                     {"2 threads", {.threads = 2}},
                                     {0}};
static const struct row softmax[] = {{"", {0}}, {"fast", {.softmax = ATTN_FAST}}, {0}};
static const struct row precisions[] = {{"", {0}},
                                        {"f32", {.precision = ATTN_F32}},
                                        {"int16", {.precision = ATTN_I16}},
                                        {"int8", {.precision = ATTN_I8}},
                                        {"int8 fast", {.precision = ATTN_I8, .softmax = ATTN_FAST}},
                                        {0}};
static const struct row layouts[] = {{"", {0}}, {"blhd", {.layout = ATTN_BLHD}}, {0}};
static const struct row options[] = {{"", {0}},
                                     {"bool mask", {.mask = BOOL_MASK}},
                                     {"float mask", {.mask = FLOAT_MASK}},
                                     {"blhd", {.layout = ATTN_BLHD}},
                                     {"window 512", {.window = 512}},
                                     {"softcap 50", {.softcap = 50}},
                                     {0}};
static const struct row densities[] = {{"", {0}},
                                       {"xattention 0.9", {.sparse = ATTN_XATTENTION}},
                                       {"density 1", {.density = 1}},
                                       {"density 0.5", {.density = 0.5}},
                                       {"density 0.25", {.density = 0.25}},
                                       {"density 0.1", {.density = 0.1}},
                                       {"density 0.05", {.density = 0.05}},
                                       {0}};

enum { F32 = 1 << ATTN_F32, F16 = 1 << ATTN_F16, BF16 = 1 << ATTN_BF16 };

static const struct group {
    const char *name;
    struct shape shape;
    unsigned dtypes;
    const struct row *rows;
} groups[] = {
    {"standard/bert", BERT, F32 | F16 | BF16, softmax},
    {"standard/phi2", PHI2, F32 | F16 | BF16, softmax},
    {"standard/llama", LLAMA, F32 | F16 | BF16, softmax},
    {"standard/decode-32k", DECODE_32K, F32 | F16 | BF16, softmax},
    {"standard/decode-b16", DECODE_B16, F32 | F16 | BF16, softmax},
    {"precisions/bert", BERT, F16 | BF16, precisions},
    {"precisions/llama", LLAMA, F16 | BF16, precisions},
    {"backends/llama", LLAMA, F32 | F16, backends},
    {"backends/decode-32k", DECODE_32K, F32 | BF16, backends},
    {"threads/llama", LLAMA, F32, threads},
    {"long/31744", {1, 2, 2, 31744, 31744, 64, 64, true}, BF16, softmax},
    {"options/phi2", PHI2, F32 | BF16, options},
    {"options/llama", LLAMA, F32 | BF16, options},
    {"options/decode-b16", DECODE_B16, BF16, layouts},
    {"shapes/d96", {2, 12, 4, 2048, 2048, 96, 96, true}, F32 | BF16, plain},
    {"shapes/d256", {1, 8, 4, 2048, 2048, 256, 256, true}, F32 | BF16, plain},
    {"shapes/d576", {1, 16, 1, 1024, 1024, 576, 512, true}, F32 | BF16, plain},
    {"shapes/odd", {3, 14, 2, 1009, 1531, 64, 64, true}, F32 | BF16, plain},
    {"shapes/decode-mha-d80", {4, 32, 32, 1, 2047, 80, 80, false}, F32 | BF16, plain},
    {"shapes/decode-g7-d64", {4, 14, 2, 1, 30001, 64, 64, false}, F32 | BF16, plain},
    {"shapes/decode-d576", {4, 16, 1, 1, 16384, 576, 512, false}, BF16, plain},
    {"shapes/speculate-4", {4, 32, 8, 4, 8192, 128, 128, true}, F32 | BF16, plain},
    {"sparse/llama", {1, 32, 8, 4096, 4096, 128, 128, false}, F32 | BF16, densities},
};

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, int count)
{
    qsort(values, (size_t)count, sizeof *values, compare_doubles);
    return values[count / 2];
}

struct entry {
    const char *name;
    struct workload workload;
    struct metrics metrics; /* of a verified run */
    double ms[MOST_ROUNDS], limit[MOST_ROUNDS], verify_ms[VERIFY_ROUNDS];
};

static void run_round(struct entry *entry, int round)
{
    struct metrics metrics;
    bool verify = round < VERIFY_ROUNDS;
    entry->ms[round] =
        workload_run(&entry->workload, verify ? ATTN_SAMPLE : ATTN_UNVERIFIED, &metrics);
    if (verify) {
        entry->metrics = metrics;
        entry->verify_ms[round] = metrics.verify_ms;
    }
    enum limit limit = entry->workload.memory_bound           ? LIMIT_MEMORY
                       : strcmp(metrics.backend, "avx2") == 0 ? LIMIT_AVX2
                       : metrics.precision != ATTN_F32 && cpu_probe()->features & CPU_AVX512_BF16
                           ? LIMIT_BF16
                           : LIMIT_F32;
    entry->limit[round] = limit_trial(limit, (int)metrics.threads);
}

/* Ratios are taken within a round. */
static void print_entry(const char *label, const struct entry *entry, const struct entry *first,
                        int rounds)
{
    bool memory = entry->workload.memory_bound;
    double work = memory ? entry->metrics.kv_bytes : entry->metrics.flops;
    double times[MOST_ROUNDS], speeds[MOST_ROUNDS], shares[MOST_ROUNDS], verifying[VERIFY_ROUNDS];
    for (int round = 0; round < rounds; round++) {
        times[round] = entry->ms[round];
        speeds[round] = first->ms[round] / entry->ms[round];
        shares[round] = work / (entry->ms[round] * 1e-3) / entry->limit[round];
    }
    for (int round = 0; round < VERIFY_ROUNDS; round++)
        verifying[round] = entry->verify_ms[round] / entry->ms[round];
    double ms = median(times, rounds);
    printf("%-28s %-18s %9.2f %6.2fx %7.1f %-7s %5.0f%% %6.1f%% %9.1e  %s\n", label, entry->name,
           ms, median(speeds, rounds), work / ms * 1e-6, memory ? "GB/s" : "GFLOP/s",
           100 * median(shares, rounds), 100 * median(verifying, VERIFY_ROUNDS),
           entry->metrics.accuracy.rel_l2, entry->metrics.kernel);
    if (entry->metrics.select_ms)
        printf("%-28s %-18s %9.2f\n", "", "  of it, choosing", entry->metrics.select_ms);
    fflush(stdout);
}

static void run_group(const char *label, const struct group *group, attn_dtype dtype)
{
    static struct entry entries[MOST_ROWS];
    struct entry *end = entries;
    for (const struct row *row = group->rows; row->name; row++) {
        attn_engine *engine;
        attn_error error;
        if (engine_open(&(struct engine_config){.threads = 1, .backend = row->variant.backend},
                        &engine, &error) != ATTN_OK)
            continue; /* this CPU lacks the backend */
        attn_engine_destroy(engine);
        end->name = row->name;
        workload_create(&end++->workload, &group->shape, dtype, &row->variant);
    }
    int rounds = 0;
    int64_t start = now_ns();
    for (; rounds < LEAST_ROUNDS || (rounds < MOST_ROUNDS && ms_since(start) < GROUP_MS); rounds++)
        for (struct entry *entry = entries; entry < end; entry++)
            run_round(entry, rounds);
    for (struct entry *entry = entries; entry < end; entry++) {
        print_entry(label, entry, entries, rounds);
        workload_destroy(&entry->workload);
    }
}

static void print_machine(void)
{
    attn_engine *engine;
    attn_error error;
    if (engine_open(&(struct engine_config){0}, &engine, &error) != ATTN_OK)
        return;
    attn_engine_info info = attn_engine_describe(engine);
    double limits[LIMIT_MEMORY + 1][LEAST_ROUNDS];
    for (int round = 0; round < LEAST_ROUNDS; round++)
        for (enum limit limit = LIMIT_F32; limit <= LIMIT_MEMORY; limit++)
            limits[limit][round] = limit_trial(limit, info.threads) * 1e-9;
    printf("backend %s (%s), OpenBLAS kernel %s, %d threads\n", info.backend, info.simd,
           info.blas_kernel, info.threads);
    printf("limits: f32 FMA %.0f GFLOP/s, ", median(limits[LIMIT_F32], LEAST_ROUNDS));
    if (median(limits[LIMIT_BF16], LEAST_ROUNDS) > 0)
        printf("bf16 dot product %.0f GFLOP/s, ", median(limits[LIMIT_BF16], LEAST_ROUNDS));
    printf("memory read %.1f GB/s\n\n", median(limits[LIMIT_MEMORY], LEAST_ROUNDS));
    attn_engine_destroy(engine);
}

static bool is_picked(const char *label, int argc, char **argv)
{
    bool picked = argc == 1;
    for (int i = 1; i < argc; i++)
        picked |= strstr(label, argv[i]) != NULL;
    return picked;
}

int main(int argc, char **argv)
{
    if (argc == 3 && strcmp(argv[1], "--memory-limit") == 0) /* in GB/s, on this many threads */
        return printf("%.2f\n", 1e-9 * limit_trial(LIMIT_MEMORY, (int)strtol(argv[2], NULL, 10))) <
               0;
    print_machine();
    printf("%-47s %9s %7s %15s %6s %7s %9s  kernel\n", "workload", "ms", "speed", "rate", "limit",
           "verify", "rel_l2");
    for (const struct group *group = groups; group < groups + COUNT(groups); group++)
        for (attn_dtype dtype = ATTN_F32; dtype <= ATTN_BF16; dtype++) {
            char label[64];
            snprintf(label, sizeof label, "%s/%s", group->name, attn_dtype_name(dtype));
            if (is_picked(label, argc, argv) && group->dtypes >> dtype & 1)
                run_group(label, group, dtype);
        }
    for (const struct group *group = groups; strstr(group->name, "standard/"); group++)
        if (is_picked("simulated", argc, argv))
            scaling_print(strchr(group->name, '/') + 1, &group->shape);
    return 0;
}
