/* ggml's quantised blocks, and decode steps whose heads are interleaved. Requests take no blocks,
 * so these tests plan over the numbers that the blocks stand for, and then put the blocks in. */
#include "core/attend/schedule.h"
#include "files.h"
#include "tests/plain/plain.h"

#include <stdio.h>

struct cache {
    attn_dtype dtype;
    attn_tensor bytes, numbers; /* [keys, heads, a row] */
};

static int block_bytes(attn_dtype dtype)
{
    return dtype == ATTN_Q8_0 ? 34 : 18;
}

/* Follows dequantize_row_q8_0 and dequantize_row_q4_0 of ggml. */
static void dequantise(const struct cache *cache)
{
    for (size_t i = 0; i < tensor_count(cache->numbers); i++) {
        const uint8_t *block = (uint8_t *)cache->bytes.data + i / 32 * block_bytes(cache->dtype);
        int code = cache->dtype == ATTN_Q8_0 ? (int8_t)block[2 + i % 32]
                                             : (block[2 + i % 16] >> i % 32 / 16 * 4 & 15) - 8;
        ((float *)cache->numbers.data)[i] = (float)(code * attn_load(block, ATTN_F16, 0));
    }
}

/* Any codes, under scales of either sign that differ up to sixteenfold. */
static struct cache random_cache(attn_dtype dtype, int64_t keys, int64_t heads, int64_t width,
                                 struct random *random)
{
    if (attn_dtype_is_float(dtype))
        return (struct cache){dtype, .numbers = normal(TENSOR(dtype, keys, heads, width), random)};
    struct cache cache = {dtype, TENSOR(ATTN_U8, keys, heads, width / 32 * block_bytes(dtype)),
                          TENSOR(ATTN_F32, keys, heads, width)};
    uint8_t *bytes = cache.bytes.data;
    for (size_t at = 0; at < tensor_count(cache.bytes); at += (size_t)block_bytes(dtype)) {
        double size = (double)random_between(random, 1, 16) / (dtype == ATTN_Q8_0 ? 700 : 45);
        attn_store(bytes + at, ATTN_F16, 0, random_chance(random, 0.5) ? size : -size);
        for (int i = 2; i < block_bytes(dtype); i++)
            bytes[at + i] = (uint8_t)random_between(random, 0, 255);
    }
    dequantise(&cache);
    return cache;
}

static struct request causal_request(attn_tensor q, const struct cache caches[2])
{
    struct request request = {options_default(), q, caches[KEYS].numbers,
                              .v = caches[VALUES].numbers};
    request.options.layout = ATTN_BLHD;
    request.options.causal = true;
    request.options.align = ATTN_BOTTOM_RIGHT;
    request.options.precision = ATTN_BF16;
    request.options.verify = ATTN_FULL;
    return request;
}

static struct result run_on(attn_engine *engine, const struct request *request,
                            const struct cache caches[2])
{
    struct result result = {0};
    attn_plan *plan = plan_of(engine, request, &result.error);
    ck_assert_msg(plan, "%s", result.error.message);
    for (enum side side = KEYS; side <= VALUES; side++) {
        struct view *view = side == KEYS ? &plan->problem.k : &plan->problem.v;
        if (caches[side].bytes.data)
            *view = view_of(&caches[side].bytes, ATTN_BLHD);
        view->dtype = plan->problem.source.dtypes[side] = caches[side].dtype;
    }
    ck_assert_int_eq(attn_plan_execute(plan, &result.error), ATTN_OK);
    result.outputs = plan->outputs;
    result.metrics = plan->metrics;
    attn_plan_destroy(plan);
    return result;
}

/* Numbers of at least 12 bits for q, and of 15 for the rest, leave a sixteenth of bf16's error. */
static void assert_right(const struct request *request, const struct result *result,
                         const char *label)
{
    assert_matches_naive(request, result, label);
    ck_assert_int_eq(result->metrics.rows_redone, 0);
    bool integers = strstr(result->metrics.kernel, "narrow_blocks");
    ck_assert_msg(!integers || request->options.softmax == ATTN_FAST ||
                      result->metrics.accuracy.rel_l2 <= 0x1p-11,
                  "%s: the error is %g", label, result->metrics.accuracy.rel_l2);
}

START_TEST(blocks_match_naive_attention)
{
    static const attn_dtype dtypes[] = {ATTN_Q8_0, ATTN_Q4_0, ATTN_F16};
    static const attn_dtype precisions[] = {ATTN_BF16, ATTN_BF16, ATTN_BF16, ATTN_F32, ATTN_F64};
    attn_engine *engine = engine_new(_i, 2);
    for (long seed = 0; seed < seed_count() / 2; seed++, tensors_release()) {
        struct random random = random_seeded((uint64_t)seed);
        int64_t keys = random_between(&random, 1, 150), heads = random_between(&random, 1, 2),
                width = 32 * (random_between(&random, 1, 4)), rows = 1 + seed % 7,
                queries = seed % 4 ? 1 + seed % 2 : 9;
        struct cache caches[] = {
            random_cache(dtypes[seed % 3], keys, heads, width, &random),
            random_cache(dtypes[seed / 3 % 3], keys, heads, 32 * (1 + seed % 5 / 2), &random)};
        struct request request =
            causal_request(normal(TENSOR(ATTN_F32, queries, heads * rows, width), &random), caches);
        request.options.precision = precisions[seed % 5];
        request.options.softmax = random_chance(&random, 0.75) ? ATTN_ACCURATE : ATTN_FAST;
        request.options.window_left = random_chance(&random, 0.7) ? -1 : 70;
        request.options.softcap = random_chance(&random, 0.75) ? 0 : 3;
        struct result result = run_on(engine, &request, caches);
        char label[96];
        snprintf(label, sizeof label, "%s, seed %ld", result.metrics.kernel, seed);
        assert_right(&request, &result, label);
    }
    attn_engine_destroy(engine);
}
END_TEST

/* On a CPU that has the instructions, the other tests never run their plain-C versions. */
START_TEST(plain_instructions_give_the_same_bits)
{
    struct backend plain, twin;
    for (int i = 0; plain_backend(i, &plain); i++) {
        if (!hardware_twin(&plain, &twin))
            continue;
        attn_engine *engines[] = {engine_with(plain, 1), engine_with(twin, 1)};
        struct random random = random_seeded((uint64_t)i);
        for (attn_dtype keys = ATTN_Q8_0; keys <= ATTN_Q4_0; keys++) {
            struct cache caches[] = {
                random_cache(keys, 99, 1, 64, &random),
                random_cache(keys == ATTN_Q8_0 ? ATTN_Q4_0 : ATTN_Q8_0, 99, 1, 64, &random)};
            struct request request =
                causal_request(normal(TENSOR(ATTN_F32, 1, 5, 64), &random), caches);
            ck_assert(same_bits(run_on(engines[0], &request, caches).outputs.output,
                                run_on(engines[1], &request, caches).outputs.output));
        }
        attn_engine_destroy(engines[0]);
        attn_engine_destroy(engines[1]);
    }
}
END_TEST

/* Every product has the same sign and the largest size. */
START_TEST(the_widest_sums_do_not_overflow)
{
    enum { KEY_COUNT = 2 * KEY_TILE, WIDTH = ATTN_MAX_HEAD_DIM };
    attn_engine *engine = engine_new(_i, 1);
    struct random random = random_seeded(1);
    for (attn_dtype dtype = ATTN_Q8_0; dtype <= ATTN_Q4_0; dtype++) {
        struct cache cache = random_cache(dtype, KEY_COUNT, 1, WIDTH, &random);
        memset(cache.bytes.data, dtype == ATTN_Q8_0 ? 0x80 : 0, tensor_count(cache.bytes));
        for (size_t b = 0; b < KEY_COUNT * WIDTH / 32; b++)
            attn_store((char *)cache.bytes.data + b * block_bytes(dtype), ATTN_F16, 0,
                       dtype == ATTN_Q8_0 ? 0x1p-10 : 0x1p-6);
        dequantise(&cache);
        struct cache caches[] = {cache, cache};
        struct request request = causal_request(filled(TENSOR(ATTN_F32, 1, 1, WIDTH), -1), caches);
        request.options.return_lse = true;
        struct result result = run_on(engine, &request, caches);
        assert_right(&request, &result, backend_label(_i));
    }
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(a_scale_that_is_not_finite_spoils_just_the_rows_that_see_it)
{
    enum { QUERIES = 3, KEY_COUNT = 100, WIDTH = 64 };
    attn_engine *engine = engine_new(_i, 1);
    for (int i = 0; i < 8; i++, tensors_release()) {
        struct random random = random_seeded((uint64_t)i);
        attn_dtype dtype = i & 1 ? ATTN_Q8_0 : ATTN_Q4_0;
        struct cache caches[] = {random_cache(dtype, KEY_COUNT, 1, WIDTH, &random),
                                 random_cache(dtype, KEY_COUNT, 1, WIDTH, &random)};
        struct request request =
            causal_request(normal(TENSOR(ATTN_F32, QUERIES, 1, WIDTH), &random), caches);
        attn_tensor clean = run_on(engine, &request, caches).outputs.output,
                    bytes = caches[i >> 1 & 1].bytes;
        attn_store((char *)bytes.data + tensor_count(bytes) - block_bytes(dtype), ATTN_F16, 0,
                   i & 4 ? NAN : INFINITY);
        attn_tensor output = run_on(engine, &request, caches).outputs.output;
        ck_assert(!isfinite(tensor_get(output, QUERIES * WIDTH - 1)));
        clean.shape[0] = output.shape[0] = QUERIES - 1;
        ck_assert(same_bits(clean, output));
    }
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(interleaved_heads_match_naive_attention)
{
    static const attn_dtype dtypes[] = {ATTN_F16, ATTN_Q8_0};
    for (int threads = 1; threads <= 3; threads++, tensors_release()) {
        attn_engine *engine = engine_new(_i, threads);
        struct random random = random_seeded((uint64_t)threads);
        int64_t keys = 400 + 211 * threads, heads = threads == 1 ? 35 : 5;
        struct cache caches[] = {random_cache(dtypes[threads % 2], keys, heads, 32, &random),
                                 random_cache(dtypes[threads % 2], keys, heads, 32, &random)};
        struct request request =
            causal_request(normal(TENSOR(ATTN_F32, threads, heads * threads, 32), &random), caches);
        struct result result = run_on(engine, &request, caches);
        assert_right(&request, &result, backend_label(_i));

        attn_plan *plan = plan_of(engine, &request, &result.error);
        struct schedule schedule;
        struct backend backend = backend_of(_i);
        ck_assert_int_eq(schedule_init(&schedule, &plan->problem, &backend, threads), ATTN_OK);
        ck_assert(schedule.items->interleaved && schedule.item_count >= threads);
        schedule_free(&schedule);
        attn_plan_destroy(plan);
        attn_engine_destroy(engine);
    }
}
END_TEST

void block_tests(TCase *tests)
{
    tcase_add_loop_test(tests, blocks_match_naive_attention, 0, backend_count());
    tcase_add_test(tests, plain_instructions_give_the_same_bits);
    tcase_add_loop_test(tests, the_widest_sums_do_not_overflow, 0, backend_count());
    tcase_add_loop_test(tests, a_scale_that_is_not_finite_spoils_just_the_rows_that_see_it, 0,
                        backend_count());
    tcase_add_loop_test(tests, interleaved_heads_match_naive_attention, 0, backend_count());
}
