/* sparse=sketch on every backend, against dense attention over the same cache. */
#include "caches.h"
#include "core/kernels/sketch.h"
#include "files.h"

enum { SEQUENCES = 2, KV_HEADS = 2, KV_ROWS = 1100, NEEDLES = 24 };

/* The queries of a sequence are alike, and a few keys, anywhere, get a logit of about 8 from them.
 * The others get about 0, and so hold 3% of the weight. */
static void plant_needles(struct request *request, struct random *random)
{
    size_t width = (size_t)request->q.shape[3];
    attn_tensor direction = normal(TENSOR(ATTN_F32, (int64_t)width), random);
    double squares = 0;
    for (size_t d = 0; d < width; d++)
        squares += tensor_get(direction, d) * tensor_get(direction, d);
    for (size_t row = 0; row < tensor_count(request->q); row += width)
        for (size_t d = 0; d < width; d++)
            tensor_set(request->q, row + d,
                       0.05 * tensor_get(request->q, row + d) + tensor_get(direction, d));
    for (size_t head = 0; head < SEQUENCES * KV_HEADS; head++)
        for (int i = 0; i < NEEDLES; i++) {
            size_t key = head * KV_ROWS + (size_t)random_between(random, 0, KV_ROWS - 1);
            for (size_t d = 0; d < width; d++)
                tensor_set(request->k, key * width + d,
                           tensor_get(direction, d) * 8 * sqrt((double)width) / squares);
        }
}

static struct request random_step(struct random *random)
{
    static const int64_t groups[] = {1, 3, 4, 7}, tokens[] = {1, 1, 5}, widths[] = {40, 64, 136};
    int64_t heads = KV_HEADS * RANDOM_PICK(random, groups), width = RANDOM_PICK(random, widths);
    struct request request = request_of(
        normal(TENSOR(ATTN_BF16, SEQUENCES, heads, RANDOM_PICK(random, tokens), width), random),
        normal(TENSOR(ATTN_BF16, SEQUENCES, KV_HEADS, KV_ROWS, width), random),
        normal(TENSOR(ATTN_BF16, SEQUENCES, KV_HEADS, KV_ROWS, width), random));
    plant_needles(&request, random);
    request.kv_lens = VECTOR(ATTN_I64, KV_ROWS, (double)random_between(random, 900, KV_ROWS));
    request.options.scale = NAN;
    request.options.position = 0;
    request.options.out_dtype = ATTN_F32;
    request.options.causal = true;
    request.options.window_left = random_chance(random, 0.3) ? 800 : -1;
    request.options.softcap = random_chance(random, 0.3) ? 30 : 0;
    if (random_chance(random, 0.3))
        request.sinks = filled(TENSOR(ATTN_F32, heads), 9);
    if (random_chance(random, 0.3)) {
        request.mask = filled(TENSOR(ATTN_BOOL, KV_ROWS), 1);
        for (int64_t j = random_between(random, 0, 300); j < 400; j++)
            tensor_set(request.mask, (size_t)j, 0);
    }
    return request;
}

/* Missing one of 24 equal needles would cost 20% of the output and 4% of the sum. */
START_TEST(every_needle_is_found_and_the_rest_is_estimated)
{
    static const attn_dtype dtypes[] = {ATTN_I4, ATTN_I8, ATTN_BF16, ATTN_F16, ATTN_F32};
    attn_engine *engine = engine_new(_i, 2);
    for (long seed = 0; seed < max64(seed_count() / 12, COUNT(dtypes)); seed++, tensors_release()) {
        struct seeded_case each = seeded_case(_i, seed);
        struct request request = random_step(&each.random);
        int64_t width = request.q.shape[3];
        request.cache = cache_with(
            engine, (attn_cache_geometry){1, KV_HEADS, width, width, dtypes[seed % COUNT(dtypes)]},
            "sketch");
        run_request(engine, &request);
        request.k = request.v = request.kv_lens =
            (attn_tensor){0}; /* new tokens are read unquantised */
        request.options.position = ATTN_NO_POSITION;
        struct result dense = run_request(engine, &request);
        request.options.sparse = ATTN_SKETCH;
        request.options.softmax = random_chance(&each.random, 0.3) ? ATTN_FAST : ATTN_ACCURATE;
        struct result sketched = run_request(engine, &request);
        double error = worst_row(sketched.outputs.output, dense.outputs.output);
        double lse_error = measure(sketched.outputs.lse, dense.outputs.lse).max_abs;
        ck_assert_msg(sketched.metrics.sparse == ATTN_SKETCH && error > 0 && error < 0.02 &&
                          lse_error < 0.01,
                      "%s: output %g, lse %g", each.label, error, lse_error);
        attn_cache_destroy(request.cache);
    }
    attn_engine_destroy(engine);
}
END_TEST

/* A head of noise, and one with the same keys but for a sink, which outweighs them all. */
static struct request flat_and_peaked(int64_t keys, int64_t width)
{
    struct random random = seeded_case(0, 0).random;
    struct request request = request_of(filled(TENSOR(ATTN_BF16, 1, 2, 1, width), 1),
                                        normal(TENSOR(ATTN_BF16, 1, 2, keys, width), &random),
                                        normal(TENSOR(ATTN_BF16, 1, 2, keys, width), &random));
    for (int64_t d = 0; d < width; d++)
        tensor_set(request.k, (size_t)(keys * width + d), 2);
    request.options.scale = NAN;
    request.options.position = 0;
    request.options.precision = request.options.out_dtype = ATTN_F32;
    return request;
}

/* One thread takes a head through all stages, and several cut it into chunks. */
START_TEST(a_flat_head_is_only_probed_on_any_number_of_threads)
{
    enum { ROWS = 256 * KEY_TILE, WIDTH = 64 };
    struct result results[2];
    for (int i = 0; i < 2; i++) {
        attn_engine *engine = engine_new(0, i ? 3 : 1);
        struct request request = flat_and_peaked(ROWS, WIDTH);
        request.cache =
            cache_with(engine, (attn_cache_geometry){1, 2, WIDTH, WIDTH, ATTN_BF16}, "sketch");
        request.options.sparse = ATTN_SKETCH;
        results[i] = run_request(engine, &request);
        attn_cache_destroy(request.cache);
        attn_engine_destroy(engine);

        const struct metrics *metrics = &results[i].metrics;
        ck_assert_int_eq(metrics->keys_computed, ROWS + 2 * KEY_TILE); /* the first and last tile */
        double sketches = metrics->kv_bytes - (double)metrics->keys_computed * 4 * WIDTH,
               one_head = (double)sketch_layout_of(WIDTH, WIDTH).bytes * ROWS / KEY_TILE;
        ck_assert_msg(sketches > one_head && sketches < 1.25 * one_head, "%g heads were scanned",
                      sketches / one_head);
    }
    ck_assert_double_lt(worst_row(results[1].outputs.output, results[0].outputs.output), 1e-5);
    tensors_release();
}
END_TEST

void sketch_tests(TCase *tests)
{
    tcase_add_test(tests, a_flat_head_is_only_probed_on_any_number_of_threads);
    tcase_add_loop_test(tests, every_needle_is_found_and_the_rest_is_estimated, 0, backend_count());
}
