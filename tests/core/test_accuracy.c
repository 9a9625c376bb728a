/* The stated error limits, and the truth of the accuracy metrics. */
#include "core/base/error_stats.h"
#include "files.h"

static struct request sized_request(attn_dtype dtype, int64_t heads, int64_t queries, int64_t keys,
                                    int64_t width)
{
    struct random random = random_seeded(7);
    return normal_request(&random, dtype, heads, queries, keys, width);
}

START_TEST(f32_error_is_within_2e_6_at_a_long_context)
{
    attn_engine *engine = engine_new(_i, 1);
    struct request request = sized_request(ATTN_F32, 1, 20, 32768, 32);
    attn_tensor exact = naive_output(&request);
    for (int64_t queries = 20; queries >= 2; queries /= 10) {
        request.q.shape[1] = exact.shape[1] = queries;
        ck_assert_double_le(measure(run_request(engine, &request).outputs.output, exact).rel_l2,
                            2e-6);
    }
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(half_error_is_within_twice_that_of_rounding)
{
    attn_engine *engine = engine_new(_i, 2);
    for (int i = 0; i < 4; i++) {
        attn_dtype dtype = i % 2 ? ATTN_F16 : ATTN_BF16;
        int64_t queries = i / 2 ? 70 : 10;
        struct request request = sized_request(dtype, 1, queries, 1000, 64);
        attn_tensor exact = naive_output(&request), rounded = TENSOR(dtype, queries, 64);
        listed(rounded, exact.data);
        ck_assert_double_le(measure(run_request(engine, &request).outputs.output, exact).rel_l2,
                            2 * measure(rounded, exact).rel_l2);
    }
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(full_metrics_are_those_of_the_returned_output)
{
    attn_engine *engine = engine_new(0, 2);
    struct request request = sized_request(ATTN_BF16, 3, 150, 300, 24);
    request.options.verify = ATTN_FULL;
    struct result result = run_request(engine, &request);
    attn_accuracy got = result.metrics.accuracy,
                  expected = measure(result.outputs.output, naive_output(&request));
    ck_assert_int_eq(got.rows_checked, 450);
    ck_assert_int_eq(got.rows_total, 450);
    ck_assert_double_eq_tol(got.pcc, expected.pcc, 1e-12);
    ck_assert_double_eq_tol(got.rel_l2, expected.rel_l2, 1e-12);
    ck_assert_double_eq_tol(got.max_abs, expected.max_abs, 1e-12);
    attn_engine_destroy(engine);
}
END_TEST

START_TEST(a_small_problem_is_checked_in_full)
{
    attn_accuracy got = run_in_mode(0, sized_request(ATTN_F32, 4, 64, 64, 64)).metrics.accuracy;
    ck_assert_int_eq(got.rows_checked, 256);
}
END_TEST

/* Only one head's, or one quarter's, rows have any error: the others see no key. */
START_TEST(the_sample_reaches_every_head_and_every_quarter)
{
    enum { HEADS = 6, ROWS = 256 };
    struct request request = sized_request(ATTN_F16, HEADS, ROWS, 512, 8);
    request.mask = TENSOR(ATTN_BOOL, HEADS, ROWS, 1);
    for (int i = 0; i < HEADS * ROWS; i++)
        tensor_set(request.mask, (size_t)i, i / ROWS == _i / 4 && i % ROWS / (ROWS / 4) == _i % 4);
    attn_accuracy got = run_in_mode(0, request).metrics.accuracy;
    ck_assert_int_lt(got.rows_checked, got.rows_total);
    ck_assert_double_gt(got.rel_l2, 0);
    ck_assert_double_eq(got.rel_l2, run_in_mode(0, request).metrics.accuracy.rel_l2);
}
END_TEST

START_TEST(pcc_against_a_constant_is_undefined)
{
    struct error_stats constant = {0}, offset = {0};
    error_stats_add(&constant, VALUES(0.3, 0.9, -2), VALUES(1, 1, 1), 3);
    error_stats_add(&constant, VALUES(4, 1), VALUES(1, 1 + 0x1p-52), 2);
    ck_assert_double_nan(error_stats_pcc(&constant));
    error_stats_add(&offset, VALUES(1e9 + 1, 1e9 + 2), VALUES(1e9 + 3, 1e9 + 2), 2);
    error_stats_add(&offset, VALUES(1e9 + 3), VALUES(1e9 + 1), 1);
    ck_assert_double_eq_tol(error_stats_pcc(&offset), -1, 1e-9);
}
END_TEST

START_TEST(an_output_dtype_that_overflows_is_reported)
{
    struct request request = request_of(COLUMN(0), COLUMN(0), COLUMN(1e5));
    request.options.out_dtype = ATTN_F16;
    attn_accuracy got = run_in_mode(0, request).metrics.accuracy;
    ck_assert_int_eq(got.nonfinite, 1);
    ck_assert_double_infinite(got.rel_l2);
}
END_TEST

START_TEST(halves_round_to_nearest_even)
{
    for (attn_dtype dtype = ATTN_F16; dtype <= ATTN_BF16; dtype++)
        for (uint16_t bits = 0; isfinite(attn_load(&(uint16_t){bits + 1}, dtype, 0)); bits++) {
            uint16_t next = bits + 1, got[3];
            double low = attn_load(&bits, dtype, 0),
                   middle = (low + attn_load(&next, dtype, 0)) / 2;
            attn_store(got, dtype, 0, -low);
            attn_store(got, dtype, 1, middle);
            attn_store(got, dtype, 2, nextafter(middle, INFINITY));
            if (got[0] != (bits | 0x8000) || got[1] != (next & ~1) || got[2] != next)
                ck_abort_msg("%s rounds wrongly near %#x", attn_dtype_name(dtype), bits);
        }
    ck_assert_double_eq(attn_load(&(uint16_t){0x7bff}, ATTN_F16, 0), 65504);
    ck_assert_double_eq(attn_load(&(uint16_t){0x3fc0}, ATTN_BF16, 0), 1.5);
}
END_TEST

void accuracy_tests(TCase *tests)
{
    tcase_add_loop_test(tests, f32_error_is_within_2e_6_at_a_long_context, 0, backend_count());
    tcase_add_loop_test(tests, half_error_is_within_twice_that_of_rounding, 0, backend_count());
    tcase_add_test(tests, full_metrics_are_those_of_the_returned_output);
    tcase_add_test(tests, a_small_problem_is_checked_in_full);
    tcase_add_loop_test(tests, the_sample_reaches_every_head_and_every_quarter, 0, 24);
    tcase_add_test(tests, pcc_against_a_constant_is_undefined);
    tcase_add_test(tests, an_output_dtype_that_overflows_is_reported);
    tcase_add_test(tests, halves_round_to_nearest_even);
}
