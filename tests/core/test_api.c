/* The C interface: keys, plans that run twice, and the caller's floating-point mode. */
#include "caches.h"
#include "core/problem/problem.h"
#include "files.h"

#include <fenv.h>

static attn_error error;

START_TEST(a_call_by_keys_gives_what_its_request_gives)
{
    struct random random = random_seeded(1);
    struct request request = request_of(normal(TENSOR(ATTN_F32, 70, 16), &random),
                                        normal(TENSOR(ATTN_F32, 70, 16), &random),
                                        normal(TENSOR(ATTN_F32, 70, 16), &random));
    request.options.causal = true;
    attn_engine *engine;
    attn_cache *cache;
    attn_call *call;
    attn_plan *plan;
    assert_ok(attn_engine_open((const char *[]){"threads", "1", NULL}, &engine, &error), error);
    assert_ok(attn_cache_open(engine,
                              (const char *[]){"layers", "1", "kv_heads", "1", "head_dim", "16",
                                               "dtype", "float32", NULL},
                              &cache, &error),
              error);
    assert_ok(attn_call_create(&call, &error), error);
    assert_ok(attn_call_set_tensor(call, "q", &request.q, &error), error);
    assert_ok(attn_call_set_tensor(call, "k", &request.k, &error), error);
    assert_ok(attn_call_set_tensor(call, "v", &request.v, &error), error);
    assert_ok(attn_call_set_option(call, "causal", "true", &error), error);
    assert_ok(attn_call_set_option(call, "verify", "sample", &error), error);
    assert_ok(attn_call_set_number(call, "scale", 1, &error), error);
    assert_ok(attn_call_set_number(call, "position", 0, &error), error);
    attn_call_set_cache(call, cache);
    ck_assert_int_eq(attn_call_set_number(call, "softcap", -1, &error), ATTN_INVALID);
    ck_assert_int_eq(attn_call_set_option(call, "is_causal", "true", &error), ATTN_INVALID);
    assert_contains(error.message, "causal, align");
    assert_ok(attn_call_plan(engine, call, &plan, &error), error);
    attn_call_destroy(call);

    ck_assert_ptr_null(attn_plan_output(plan, "lse"));
    ck_assert_int_eq(attn_plan_execute(plan, &error), ATTN_INVALID);
    attn_tensor *output = attn_plan_output(plan, "output");
    output->data = tensor_allocate(*output, 0).data;
    assert_ok(attn_plan_execute(plan, &error), error);
    struct result expected = run_request(engine, &request);
    ck_assert(same_bits(*output, expected.outputs.output));
    ck_assert_double_eq(attn_plan_number(plan, "accuracy.rel_l2"),
                        expected.metrics.accuracy.rel_l2);
    ck_assert_double_nan(attn_plan_number(plan, "speed"));
    ck_assert_str_eq(attn_plan_text(plan, "precision"), "f32");
    attn_plan_destroy(plan);
    attn_cache_destroy(cache);
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(the_callers_rounding_mode_changes_no_bit_and_comes_back)
{
    attn_engine *engine = engine_new(0, 2);
    struct random random = random_seeded(2);
    attn_tensor rows = normal(TENSOR(ATTN_F32, 300, 24), &random);
    struct request request = request_of(rows, rows, rows);
    request.options.scale = NAN;
    struct result nearest = run_request(engine, &request);
    fesetround(FE_UPWARD);
    struct result upward = run_request(engine, &request);
    ck_assert_int_eq(fegetround(), FE_UPWARD);
    fesetround(FE_TONEAREST);
    ck_assert(same_bits(nearest.outputs.output, upward.outputs.output));
    ck_assert_double_eq(nearest.metrics.accuracy.rel_l2, upward.metrics.accuracy.rel_l2);
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(a_plan_run_again_reads_its_new_q_however_large)
{
    attn_engine *engine = engine_new(0, 1);
    struct random random = random_seeded(3);
    attn_cache *cache = cache_new(engine, (attn_cache_geometry){1, 1, 128, 128, cache_dtypes[_i]});
    attn_tensor keys = normal(TENSOR(ATTN_F32, 9, 128), &random);
    struct request request = write_of(cache, keys, keys, 0);
    request.q = normal(TENSOR(ATTN_F32, 1, 128), &random);
    attn_plan *plan = plan_of(engine, &request, &error);
    assert_ok(attn_plan_execute(plan, &error), error);
    for (size_t d = 0; d < 128; d++) /* it picks key 4 alone */
        tensor_set(request.q, d, 5e37 * tensor_get(keys, 4 * 128 + d));
    assert_ok(attn_plan_execute(plan, &error), error);
    for (size_t d = 0; d < 128; d++)
        ck_assert_double_eq_tol(tensor_get(plan->outputs.output, d), tensor_get(keys, 4 * 128 + d),
                                0.02);
    attn_plan_destroy(plan);
    attn_cache_destroy(cache);
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(a_nan_does_not_hide_a_number_that_the_cache_cannot_hold)
{
    attn_engine *engine = engine_new(0, 1);
    attn_cache *cache = cache_new(engine, (attn_cache_geometry){1, 1, 2, 2, cache_dtypes[_i]});
    attn_tensor row = listed(TENSOR(ATTN_F64, 1, 2), VALUES(1e39, NAN));
    struct request request = write_of(cache, row, row, 0);
    ck_assert_int_eq(try_request(engine, &request).error.status, ATTN_INVALID);
    tensor_set(row, 0, 1);
    run_request(engine, &request);
    attn_cache_destroy(cache);
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(the_count_of_visible_keys_is_exact)
{
    struct random random = random_seeded(4);
    for (int i = 0; i < 2000; i++) {
        struct sequence sequence = {random_between(&random, 1, 40), random_between(&random, 0, 40),
                                    random_between(&random, -40, 40)};
        struct problem problem = {.sequences = &sequence,
                                  .reach_left = i % 3 ? random_between(&random, 0, 30) : UNLIMITED,
                                  .reach_right =
                                      i % 5 ? random_between(&random, 0, 30) : UNLIMITED};
        int64_t pairs = 0;
        for (int64_t row = 0; row < sequence.q_len; row++)
            pairs += problem_span(&problem, 0, row).end - problem_span(&problem, 0, row).first;
        if (fabs(problem_mean_keys(&problem, 0) * (double)sequence.q_len - (double)pairs) > 1e-9)
            ck_abort_msg("case %d has %d pairs", i, (int)pairs);
    }
}
END_TEST

void api_tests(TCase *tests)
{
    tcase_add_test(tests, a_call_by_keys_gives_what_its_request_gives);
    tcase_add_test(tests, the_callers_rounding_mode_changes_no_bit_and_comes_back);
    tcase_add_loop_test(tests, a_plan_run_again_reads_its_new_q_however_large, 0,
                        COUNT(cache_dtypes));
    tcase_add_loop_test(tests, a_nan_does_not_hide_a_number_that_the_cache_cannot_hold, 0,
                        COUNT(cache_dtypes));
    tcase_add_test(tests, the_count_of_visible_keys_is_exact);
}
