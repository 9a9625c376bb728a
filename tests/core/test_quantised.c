/* int4 and centred caches on every backend, against the f64 reference over the same pages. */
#include "caches.h"
#include "files.h"

#include <stdio.h>

static attn_cache *quantised_cache(attn_engine *engine, const char *dtype, int64_t head_dim,
                                   int64_t value_dim)
{
    char sizes[2][16];
    snprintf(sizes[0], sizeof sizes[0], "%d", (int)head_dim);
    snprintf(sizes[1], sizeof sizes[1], "%d", (int)value_dim);
    const char *const fields[] = {"layers",      "1",         "kv_heads", "2",     "head_dim",
                                  sizes[0],      "value_dim", sizes[1],   "dtype", dtype,
                                  "center_keys", "true",      NULL};
    attn_cache *cache;
    attn_error error;
    ck_assert_msg(attn_cache_open(engine, fields, &cache, &error) == ATTN_OK, "%s", error.message);
    return cache;
}

static const attn_dtype precisions[] = {ATTN_F32, ATTN_BF16, ATTN_I8};

/* The bounds of docs/accuracy.md. */
static double allowed_error(attn_dtype precision)
{
    return precision == ATTN_F32 ? 2e-6 : precision == ATTN_BF16 ? 2.5e-4 : 3e-2;
}

START_TEST(every_kernel_reads_what_the_reference_reads)
{
    static const int64_t widths[] = {1, 7, 32, 64, 80, 129}, groups[] = {1, 2, 3, 5},
                         tokens[] = {1, 1, 3, 20};
    attn_engine *engine = engine_new(_i, 2);
    for (long seed = 0; seed < seed_count() / 6; seed++, tensors_release()) {
        struct random random = random_seeded((uint64_t)(_i * 1000L + seed));
        int64_t head_dim = RANDOM_PICK(&random, widths), value_dim = RANDOM_PICK(&random, widths),
                keys = random_between(&random, 200, 400), heads = 2 * RANDOM_PICK(&random, groups);
        attn_cache *cache =
            quantised_cache(engine, seed % 3 ? "int4" : "int8", head_dim, value_dim);
        struct request write = write_of(cache, normal(TENSOR(ATTN_F32, 2, keys, head_dim), &random),
                                        normal(TENSOR(ATTN_F32, 2, keys, value_dim), &random), 0);
        for (size_t i = 0; i < tensor_count(write.k); i++)
            tensor_set(write.k, i, tensor_get(write.k, i) + 0.5);
        for (size_t i = 0; i < tensor_count(write.v); i++)
            tensor_set(write.v, i, tensor_get(write.v, i) + 0.2); /* or a lone channel may cancel */
        tensor_set(write.k, (size_t)(100 * head_dim), NAN);
        tensor_set(write.v, (size_t)(100 * value_dim), NAN);
        run_request(engine, &write);

        struct request step = {
            .q = normal(TENSOR(ATTN_F32, heads, RANDOM_PICK(&random, tokens), head_dim), &random),
            .mask = filled(TENSOR(ATTN_BOOL, keys), 1),
            .options = options_default(),
            .cache = cache};
        tensor_set(step.mask, 100, 0);
        step.options.causal = true;
        step.options.softcap = random_chance(&random, 0.3) ? 2 : 0;
        step.options.verify = ATTN_FULL;
        for (size_t i = 0; i < COUNT(precisions); i++) {
            step.options.precision = precisions[i];
            struct metrics metrics = run_request(engine, &step).metrics;
            ck_assert_msg(metrics.accuracy.rel_l2 < allowed_error(metrics.precision) &&
                              !metrics.rows_redone && !metrics.accuracy.nonfinite,
                          "%s, seed %ld: %g", backend_label(_i), seed, metrics.accuracy.rel_l2);
        }
        step.options.precision = RANDOM_PICK(&random, precisions);
        tensor_set(step.mask, 100, 1);
        ck_assert_int_eq(run_request(engine, &step).metrics.accuracy.nonfinite,
                         heads / 2 * step.q.shape[1] * value_dim);
        attn_cache_destroy(cache);
    }
    attn_engine_destroy(engine);
}
END_TEST

/* Equal rows get equal weights, so every product with a channel's code has the same sign. */
START_TEST(integer_sums_do_not_overflow_where_all_tokens_agree)
{
    enum { KV_ROWS = 400, WIDTH = ATTN_MAX_HEAD_DIM };
    attn_engine *engine = engine_new(_i, 2);
    struct random random = random_seeded(1);
    attn_cache *cache = quantised_cache(engine, "int4", WIDTH, WIDTH);
    attn_tensor rows = normal(TENSOR(ATTN_F32, 2, KV_ROWS, WIDTH), &random);
    for (size_t i = WIDTH; i < tensor_count(rows); i++)
        tensor_set(rows, i, tensor_get(rows, i % WIDTH));
    struct request write = write_of(cache, rows, rows, 0);
    run_request(engine, &write);
    struct request step = {.q = normal(TENSOR(ATTN_F32, 8, 1, WIDTH), &random),
                           .options = options_default(),
                           .cache = cache};
    step.options.verify = ATTN_FULL;
    for (size_t i = 1; i < COUNT(precisions); i++) {
        step.options.precision = precisions[i];
        struct metrics metrics = run_request(engine, &step).metrics;
        ck_assert_double_lt(metrics.accuracy.rel_l2, allowed_error(metrics.precision));
    }
    attn_cache_destroy(cache);
    attn_engine_destroy(engine);
}
END_TEST

void quantised_tests(TCase *tests)
{
    tcase_add_loop_test(tests, integer_sums_do_not_overflow_where_all_tokens_agree, 0,
                        backend_count());
    tcase_add_loop_test(tests, every_kernel_reads_what_the_reference_reads, 0, backend_count());
}
