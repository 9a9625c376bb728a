/* Attention over a cache is attention over its history; failures and memory. */
#include "caches.h"
#include "core/api/engine.h"
#include "core/kernels/kernel.h"
#include "files.h"
#include "naive.h"

/* The rows of k or v from each sequence's position on; then NaN, as padding. */
static attn_tensor tail_of(attn_tensor tensor, attn_layout layout, attn_tensor positions)
{
    attn_tensor tail = tensor_allocate(tensor, 0);
    int64_t heads = tensor.shape[1 + (layout == ATTN_BLHD)],
            rows = tensor.shape[2 - (layout == ATTN_BLHD)];
    size_t size = attn_dtype_size(tensor.dtype);
    for (int64_t plane = 0; plane < tensor.shape[0] * heads; plane++) {
        int64_t b = plane / heads, h = plane % heads,
                position = (int64_t)tensor_get(positions, (size_t)b);
        for (int64_t j = position; j < rows; j++)
            memcpy((char *)tail.data + size * tensor_index(tail, layout, b, h, j - position, 0),
                   (char *)tensor.data + size * tensor_index(tensor, layout, b, h, j, 0),
                   size * (size_t)tensor.shape[3]);
    }
    return tail;
}

/* Writes a random request's keys with a wrong tail, then corrects the tail in the attending call.
 */
static void check_over_cache(attn_engine *engine, attn_dtype dtype, struct random *random,
                             const char *label)
{
    struct request request = random_request(random);
    struct naive sizes = naive_of(&request);
    naive_free(&sizes);
    attn_cache *cache = cache_new(
        engine, (attn_cache_geometry){2, sizes.kv_heads, sizes.head_dim, sizes.value_dim, dtype});
    request.k = as_dtype(
        request.k, request.k.dtype == ATTN_F64 ? ATTN_F32 : request.k.dtype); /* rounds once */
    request.v = as_dtype(request.v, request.v.dtype == ATTN_F64 ? ATTN_F32 : request.v.dtype);
    if (!request.kv_lens.dtype)
        request.kv_lens = filled(TENSOR(ATTN_I64, sizes.batch), (double)sizes.kv_rows);
    tensor_set(request.kv_lens, 0, (double)sizes.kv_rows); /* masks span the longest sequence */

    struct request first = write_of(cache, request.k, request.v, 0), second = request;
    first.options.layout = request.options.layout;
    first.options.layer = second.options.layer = 1;
    run_request(engine, &first);
    second.cache = cache;
    second.positions = TENSOR(ATTN_I32, sizes.batch);
    second.kv_lens = TENSOR(ATTN_I32, sizes.batch);
    for (size_t b = 0; b < (size_t)sizes.batch; b++) {
        tensor_set(second.positions, b,
                   (double)random_between(random, 0, (int64_t)tensor_get(request.kv_lens, b)));
        tensor_set(second.kv_lens, b,
                   tensor_get(request.kv_lens, b) - tensor_get(second.positions, b));
    }
    second.k = tail_of(request.k, request.options.layout, second.positions);
    second.v = tail_of(request.v, request.options.layout, second.positions);
    second.options.verify = ATTN_FULL;
    struct result result = run_request(engine, &second);
    ck_assert_msg(same_bits(result.outputs.output, run_request(engine, &second).outputs.output),
                  "%s: a retry differs", label);
    ck_assert_msg(result.metrics.rows_redone == 0 && result.metrics.accuracy.rel_l2 < 0.2,
                  "%s: the reference disagrees", label);
    request = stateless_twin(request, cache);
    assert_matches_naive(&request, &result, label);
    attn_cache_destroy(cache);
}

START_TEST(every_option_works_over_every_cache)
{
    attn_engine *engine = engine_new(_i, 3);
    for (long i = 0; i < seed_count() / 2; i++) {
        struct seeded_case each = seeded_case(_i, i);
        check_over_cache(engine, cache_dtypes[i % 4], &each.random, each.label);
        tensors_release();
    }
    ck_assert_int_eq(attn_engine_describe(engine).cache_bytes, 0);
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(int8_survives_large_channels)
{
    attn_engine *engine = engine_new(_i / 2, 2);
    struct random random = random_seeded(5);
    attn_tensor k = normal(TENSOR(ATTN_F32, 300, 80), &random),
                v = normal(TENSOR(ATTN_F32, 300, 80), &random);
    for (size_t i = 7; i < tensor_count(k); i += 20)
        tensor_set(k, i, tensor_get(k, i) + 20);
    for (int64_t queries = 4; queries < 100; queries *= 10) {
        struct request request = write_of(NULL, k, v, ATTN_NO_POSITION);
        request.q = normal(TENSOR(ATTN_F32, queries, 80), &random);
        attn_tensor exact = run_request(engine, &request).outputs.output;
        request.cache = cache_new(engine, (attn_cache_geometry){1, 1, 80, 80, ATTN_I8});
        request.options.position = 0;
        request.options.softmax = _i % 2 ? ATTN_FAST : ATTN_ACCURATE;
        /* Unrotated, a step of 22/127 gives logits an error of 0.05, and so a PCC of 0.9987. */
        ck_assert_double_ge(measure(run_request(engine, &request).outputs.output, exact).pcc,
                            0.9993);
        attn_cache_destroy(request.cache);
    }
    attn_engine_destroy(engine);
}
END_TEST

static attn_tensor scaled(attn_tensor tensor, double factor)
{
    for (size_t i = 0, count = tensor_count(tensor); i < count; i++)
        tensor_set(tensor, i, tensor_get(tensor, i) * factor);
    return tensor;
}

/* Integer products scale a query, and a tile's weights, to 15 bits, whatever their size. */
START_TEST(an_int8_step_is_accurate_at_any_magnitude)
{
    static const struct {
        double q, k, v;
    } sizes[] = {{1, 1, 1}, {0, 1, 1}, {1e-25, 1e25, 1e-30}, {1e25, 1e-25, 1e30}};
    static const int64_t widths[] = {24, 128, 512, 1024};
    attn_engine *engine = engine_new(_i, 1);
    struct random random = random_seeded(6);
    for (size_t i = 0; i < COUNT(sizes) * COUNT(widths); i++) {
        int64_t width = widths[i % COUNT(widths)];
        size_t size = i / COUNT(widths);
        struct request request =
            write_of(cache_new(engine, (attn_cache_geometry){1, 1, width, width, ATTN_I8}),
                     scaled(normal(TENSOR(ATTN_F32, 201, width), &random), sizes[size].k),
                     scaled(normal(TENSOR(ATTN_F32, 201, width), &random), sizes[size].v), 0);
        request.q = scaled(normal(TENSOR(ATTN_F32, 7, width), &random), sizes[size].q);
        request.options.precision = ATTN_BF16;
        request.options.verify = ATTN_FULL;
        struct metrics metrics = run_request(engine, &request).metrics;
        ck_assert_double_le(metrics.accuracy.rel_l2, 0x1p-12);
        ck_assert_int_eq(metrics.rows_redone, 0);
        attn_cache_destroy(request.cache);
    }
    attn_engine_destroy(engine);
}
END_TEST

/* A row with one channel rotates into the largest whole numbers in every channel. */
START_TEST(the_largest_integer_products_do_not_overflow)
{
    attn_engine *engine = engine_new(_i, 1);
    for (int64_t width = 256; width <= ATTN_MAX_HEAD_DIM; width *= 2) {
        attn_tensor k = filled(TENSOR(ATTN_F32, KEY_TILE, width), 0);
        for (size_t j = 0; j < KEY_TILE; j++)
            tensor_set(k, j * (size_t)width, 127 * sqrt((double)width));
        struct request request =
            write_of(cache_new(engine, (attn_cache_geometry){1, 1, width, width, ATTN_I8}), k,
                     filled(TENSOR(ATTN_F32, KEY_TILE, width), 127 * 0x1.fep0), 0);
        request.q = filled(TENSOR(ATTN_F32, 1, width), 0);
        tensor_set(request.q, 0, 0x1.fffep0 * sqrt((double)width));
        request.options.precision = ATTN_BF16;
        request.options.return_lse = true;
        attn_outputs outputs = run_request(engine, &request).outputs;
        double logit = tensor_get(request.q, 0) * 127;
        ck_assert_double_eq_tol(tensor_get(outputs.lse, 0), logit + log(KEY_TILE), logit * 0x1p-7);
        ck_assert_double_eq_tol(tensor_get(outputs.output, 0), 127 * 0x1.fep0, 1e-3);
        attn_cache_destroy(request.cache);
    }
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(nan_in_a_cache_shows_only_where_it_is_seen)
{
    attn_engine *engine = engine_new(_i / 4, 1);
    for (int victim = 0; victim < 16; victim++) {
        int64_t queries = victim & 2 ? 40 : 4;
        struct request request =
            write_of(cache_new(engine, (attn_cache_geometry){1, 1, 16, 16, cache_dtypes[_i % 4]}),
                     filled(TENSOR(ATTN_F32, 50, 16), 1), filled(TENSOR(ATTN_F32, 50, 16), 1), 0);
        tensor_set(victim % 2 ? request.k : request.v, 49 * 16 + 3, NAN);
        request.q = filled(TENSOR(ATTN_F32, queries, 16), victim & 8 ? 0 : 1);
        request.options.causal = true;
        request.options.precision = victim & 4 ? ATTN_BF16 : ATTN_F32;
        struct result result = run_request(engine, &request);
        ck_assert_double_eq_tol(tensor_get(result.outputs.output, (size_t)(queries - 2) * 16 + 3),
                                1, 0x1p-7);
        ck_assert_double_nan(tensor_get(result.outputs.output, (size_t)(queries - 1) * 16 + 3));
        ck_assert_int_eq(result.metrics.rows_redone, 1);
        attn_cache_destroy(request.cache);
    }
    attn_engine_destroy(engine);
}
END_TEST

static void count_sequence(void *count, int64_t id, const int64_t *lengths)
{
    (void)id, (void)lengths;
    ++*(int *)count;
}

/* The batch overwrites sequence 0, appends to 1 and begins 2. */
START_TEST(a_failed_batch_changes_nothing)
{
    static const attn_status failures[] = {ATTN_CONFLICT, ATTN_CACHE_FULL, ATTN_DEADLINE,
                                           ATTN_INVALID, ATTN_INVALID};
    attn_engine *engine;
    attn_error error;
    ck_assert_int_eq(engine_open(&(struct engine_config){.cache_memory = 1 << 19}, &engine, &error),
                     ATTN_OK);
    attn_cache *cache = cache_new(engine, (attn_cache_geometry){1, 1, 32, 32, ATTN_F16});
    struct random random = random_seeded(1);
    attn_tensor rows = normal(TENSOR(ATTN_F32, 2, 1, 100, 32), &random);
    struct request request = write_of(cache, rows, rows, 0);
    run_request(engine, &request);
    attn_sequence_data before[] = {exported(cache, 0), exported(cache, 1)};
    int64_t bytes = attn_cache_bytes(cache);

    rows = normal(TENSOR(ATTN_F32, 3, 1, _i == 1 ? 1500 : 150, 32), &random);
    request = write_of(cache, rows, rows, ATTN_NO_POSITION);
    request.q = rows;
    request.positions = VECTOR(ATTN_I64, 10, 100, _i == 0);
    request.options.timeout_ms = _i == 2 ? 1e-6 : 0;
    tensor_set(rows, tensor_count(rows) - 1, _i == 3 ? 1e5 : 0);
    request.mask = _i == 4 ? TENSOR(ATTN_BOOL, 150) : request.mask;
    ck_assert_int_eq(try_request(engine, &request).error.status, failures[_i]);

    int sequences = 0;
    attn_cache_list(cache, count_sequence, &sequences);
    ck_assert_int_eq(sequences, 2);
    ck_assert(same_data(before[0], exported(cache, 0)) && same_data(before[1], exported(cache, 1)));
    ck_assert_int_eq(attn_cache_bytes(cache), bytes);
    attn_cache_destroy(cache);
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(a_call_that_waits_for_a_sequence_meets_its_deadline)
{
    attn_engine *engine = engine_new(0, 1);
    struct request request = write_of(
        cache_new(engine, (attn_cache_geometry){1, 1, 1, 1, ATTN_F32}), COLUMN(1), COLUMN(1), 0);
    attn_plan *holder;
    attn_error error;
    ck_assert_int_eq(plan_create(engine, &request, &holder, &error), ATTN_OK);
    request.options.timeout_ms = 1;
    ck_assert_int_eq(try_request(engine, &request).error.status, ATTN_DEADLINE);
    attn_plan_destroy(holder);
    ck_assert_int_eq(attn_cache_erase(request.cache, 0, &error), ATTN_NOT_FOUND);
    attn_cache_destroy(request.cache);
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(memory_is_lean_shared_and_reused)
{
    enum { TOKENS = 8192, WIDTH = 64, HEADS = 2 };
    attn_dtype dtype = cache_dtypes[_i];
    double raw = 2.0 * TOKENS * HEADS * WIDTH * (double)attn_dtype_size(dtype);
    attn_engine *engine;
    attn_error error;
    ck_assert_int_eq(engine_open(&(struct engine_config){.cache_memory = (int64_t)(raw * 1.08)},
                                 &engine, &error),
                     ATTN_OK);
    attn_tensor rows = filled(TENSOR(ATTN_F32, HEADS, TOKENS, WIDTH), 1);
    for (int64_t heads = HEADS; heads >= 1;
         heads--) { /* the second geometry needs the first's memory */
        rows.shape[0] = heads;
        rows.shape[1] = (int64_t)TOKENS * HEADS / heads;
        struct request request = write_of(
            cache_new(engine, (attn_cache_geometry){1, heads, WIDTH, WIDTH, dtype}), rows, rows, 0);
        run_request(engine, &request);
        double alone = (double)attn_cache_bytes(request.cache);
        ck_assert(alone >= raw && alone <= 1.05 * raw);
        for (int64_t to = 1; to <= 8 * heads; to++)
            ck_assert_int_eq(attn_cache_fork(request.cache, &(attn_fork){0, to, -1, false}, &error),
                             ATTN_OK);
        ck_assert_double_lt((double)attn_cache_bytes(request.cache), 1.01 * alone);
        request.seq_ids = VECTOR(ATTN_I32, 99);
        ck_assert_int_eq(try_request(engine, &request).error.status, ATTN_CACHE_FULL);
        attn_cache_destroy(request.cache);
    }
    attn_engine_destroy(engine);
}
END_TEST

void cache_tests(TCase *tests)
{
    tcase_add_loop_test(tests, every_option_works_over_every_cache, 0, backend_count());
    add_mode_test(tests, int8_survives_large_channels);
    tcase_add_loop_test(tests, an_int8_step_is_accurate_at_any_magnitude, 0, backend_count());
    tcase_add_loop_test(tests, the_largest_integer_products_do_not_overflow, 0, backend_count());
    tcase_add_loop_test(tests, nan_in_a_cache_shows_only_where_it_is_seen, 0, 4 * backend_count());
    tcase_add_loop_test(tests, a_failed_batch_changes_nothing, 0, 5);
    tcase_add_test(tests, a_call_that_waits_for_a_sequence_meets_its_deadline);
    tcase_add_loop_test(tests, memory_is_lean_shared_and_reused, 0, COUNT(cache_dtypes));
}
