/* Inputs that have broken other attention kernels. Each runs on every backend, with both
 * softmaxes, and with one query and many, which take different kernels. */
#include "files.h"

#include <float.h>

static const int64_t query_counts[] = {1, 70};

/* Runs `request`, whose q is ignored, with queries that are all `q`. */
static void expect(int mode, struct request request, double q, double output, double lse)
{
    double tolerance = mode % 2 ? 1e-4 : 1e-6;
    for (size_t i = 0; i < COUNT(query_counts); i++) {
        request.q = filled(TENSOR(request.k.dtype, query_counts[i], 1), q);
        attn_outputs got = run_in_mode(mode, request).outputs;
        size_t last = (size_t)query_counts[i] - 1;
        ck_assert_double_eq_tol(tensor_get(got.output, last), output,
                                tolerance * fabs(output) + DBL_MIN);
        if (isinf(lse))
            ck_assert_double_eq(tensor_get(got.lse, last), lse);
        else
            ck_assert_double_eq_tol(tensor_get(got.lse, last), lse, tolerance * (1 + fabs(lse)));
    }
}

static struct request keys_and_values(attn_tensor k, attn_tensor v)
{
    return request_of((attn_tensor){0}, k, v);
}

START_TEST(no_visible_key_gives_zero)
{
    struct request request = keys_and_values(COLUMN(1, 2, 3), COLUMN(1, 2, 3));
    request.mask = VECTOR(ATTN_BOOL, 0, 0, 0);
    expect(_i, request, 1, 0, -INFINITY);
    request.sinks = VECTOR(ATTN_F32, 2.5);
    expect(_i, request, 1, 0, 2.5);
}
END_TEST

START_TEST(the_maximum_is_subtracted)
{
    expect(_i, keys_and_values(COLUMN(100, 101), COLUMN(0, 1)), 1, 0.73105858, 101.313262);
}
END_TEST

START_TEST(no_finite_number_stands_in_for_minus_infinity)
{
    expect(_i, keys_and_values(COLUMN(-60000, -60001), COLUMN(1, 3)), 1, 1.53788284, -59999.6867);
    struct request request = keys_and_values(COLUMN(0, 0), COLUMN(1, 3));
    request.mask = VECTOR(ATTN_F32, -FLT_MAX, -FLT_MAX);
    expect(_i, request, 1, 2, -FLT_MAX);
    request.mask = VECTOR(ATTN_F64, -DBL_MAX, -DBL_MAX);
    expect(_i, request, 1, 2, -INFINITY);
}
END_TEST

START_TEST(logits_may_overflow_f32_and_f64)
{
    expect(_i, keys_and_values(COLUMN(1e30, 2e30), COLUMN(1, 3)), 1e30, 3, INFINITY);
    expect(_i, keys_and_values(COLUMN(-1e30, -2e30), COLUMN(1, 3)), 1e30, 1, -INFINITY);
    attn_tensor k = listed(TENSOR(ATTN_F64, 2, 1), VALUES(1e300, 2e300));
    expect(_i, keys_and_values(k, COLUMN(1, 3)), 1e300, 3, INFINITY);
    expect(_i, keys_and_values(k, COLUMN(1, 3)), -1e300, 1, -INFINITY);
}
END_TEST

START_TEST(sums_of_values_may_overflow_f32_and_f64)
{
    expect(_i, keys_and_values(COLUMN(0, 0), COLUMN(3e38, 3e38)), 0, 3e38, M_LN2);
    expect(
        _i,
        keys_and_values(filled(TENSOR(ATTN_F64, 2, 1), 0), filled(TENSOR(ATTN_F64, 2, 1), 1.5e308)),
        0, 1.5e308, M_LN2);
    struct request request = keys_and_values(COLUMN(0), COLUMN(FLT_MAX));
    request.options.precision = ATTN_BF16; /* which rounds FLT_MAX to infinity */
    expect(_i, request, 0, FLT_MAX, 0);
}
END_TEST

START_TEST(a_sink_may_dwarf_the_keys)
{
    struct request request = keys_and_values(COLUMN(0), COLUMN(1));
    request.sinks = VECTOR(ATTN_F32, 1000);
    expect(_i, request, 0, 0, 1000);
}
END_TEST

START_TEST(the_first_tile_may_be_hidden)
{
    enum { SIZE = 640 };
    attn_tensor zeros = filled(TENSOR(ATTN_F32, SIZE, 1), 0);
    struct request request = request_of(zeros, zeros, counting(TENSOR(ATTN_F32, SIZE, 1)));
    request.mask = TENSOR(ATTN_BOOL, SIZE, SIZE);
    for (size_t i = 0; i < SIZE; i++)
        for (size_t j = 0; j < SIZE; j++)
            tensor_set(request.mask, i * SIZE + j, j <= i && i <= j + 9);
    struct result result = run_in_mode(_i, request);
    ck_assert_double_eq(tensor_get(result.outputs.output, SIZE - 1), 634.5);
    ck_assert_int_eq(result.metrics.blocks_total, 100);
    ck_assert_int_eq(result.metrics.blocks_computed, 19);
}
END_TEST

START_TEST(garbage_in_padding_stays_out)
{
    struct request request = keys_and_values(COLUMN(0, NAN), COLUMN(0.5, NAN));
    request.kv_lens = VECTOR(ATTN_I32, 1);
    expect(_i, request, 1, 0.5, 0);
}
END_TEST

START_TEST(garbage_in_a_skipped_block_stays_out)
{
    struct request request = keys_and_values(TENSOR(ATTN_F32, 128, 1), TENSOR(ATTN_F32, 128, 1));
    for (size_t j = 0; j < 64; j++) {
        tensor_set(request.k, j, 0);
        tensor_set(request.v, j, 1);
    }
    request.block_mask = listed(TENSOR(ATTN_BOOL, 1, 2), VALUES(1, 0));
    expect(_i, request, 1, 1, log(64));
}
END_TEST

START_TEST(the_last_block_may_be_partial)
{
    struct request request =
        keys_and_values(counting(TENSOR(ATTN_F32, 129, 1)), filled(TENSOR(ATTN_F32, 129, 1), 1));
    request.block_mask = listed(TENSOR(ATTN_BOOL, 1, 2), VALUES(1, 1));
    request.options.block_size = 128;
    expect(_i, request, 0, 1, log(129));
}
END_TEST

START_TEST(nan_is_not_turned_into_zero)
{
    struct result result = run_in_mode(_i, request_of(COLUMN(NAN), COLUMN(1, 2), COLUMN(1, 2)));
    ck_assert_double_nan(tensor_get(result.outputs.output, 0));
    ck_assert_double_nan(result.metrics.accuracy.pcc);
    ck_assert_int_eq(result.metrics.accuracy.nonfinite, 1);
}
END_TEST

START_TEST(the_denominator_is_wider_than_16_bits)
{
    for (attn_dtype dtype = ATTN_F16; dtype <= ATTN_BF16; dtype++) {
        attn_tensor ones = filled(TENSOR(dtype, 4096, 1), 1);
        expect(_i, keys_and_values(ones, ones), 0, 1, log(4096));
    }
}
END_TEST

START_TEST(softcap_does_not_unhide_keys)
{
    struct request request = keys_and_values(COLUMN(0, 0), COLUMN(1, 100));
    request.options.softcap = 1;
    request.mask = VECTOR(ATTN_F32, 0, -INFINITY);
    expect(_i, request, 1, 1, 0);
}
END_TEST

START_TEST(a_softcap_may_lie_outside_the_range_of_f32)
{
    struct request request = keys_and_values(COLUMN(0, 1), COLUMN(0, 1));
    request.options.softcap = 1e-300;
    expect(_i, request, 1, 0.5, M_LN2);
    request.options.softcap = 2e38;
    expect(_i, request, 1, 0.73105858, 1.3132617);
}
END_TEST

START_TEST(causal_alignment_is_as_asked)
{
    struct request request =
        request_of(COLUMN(0, 0), COLUMN(0, 0, 0, 0, 0, 0), COLUMN(0, 1, 2, 3, 4, 5));
    request.options.causal = true;
    request.options.align = ATTN_BOTTOM_RIGHT;
    ck_assert(same_bits(run_in_mode(_i, request).outputs.output, COLUMN(2, 2.5)));
    request.options.align = ATTN_TOP_LEFT;
    ck_assert(same_bits(run_in_mode(_i, request).outputs.output, COLUMN(0, 0.5)));
}
END_TEST

START_TEST(the_window_is_no_key_too_wide)
{
    struct request request = request_of(COLUMN(0, 0, 0, 0), COLUMN(0, 0, 0, 0), COLUMN(0, 1, 2, 3));
    request.options.causal = true;
    request.options.window_left = 1;
    ck_assert(same_bits(run_in_mode(_i, request).outputs.output, COLUMN(0, 0.5, 1.5, 2.5)));
}
END_TEST

START_TEST(lse_is_a_natural_logarithm)
{
    expect(_i, keys_and_values(COLUMN(1, 2, 3, 4), COLUMN(1, 1, 1, 1)), 0, 1, 1.386294);
}
END_TEST

/* One query over a long context is split across tasks. */
START_TEST(empty_splits_merge_to_empty)
{
    attn_tensor garbage = TENSOR(ATTN_F32, 8192, 128);
    struct request request = request_of(filled(TENSOR(ATTN_F32, 1, 128), 1), garbage, garbage);
    request.mask = filled(TENSOR(ATTN_BOOL, 8192), false);
    attn_outputs got = run_in_mode(_i, request).outputs;
    ck_assert(same_bits(got.output, filled(TENSOR(ATTN_F32, 1, 128), 0)));
    ck_assert_double_eq(tensor_get(got.lse, 0), -INFINITY);
}
END_TEST

void case_tests(TCase *tests)
{
    const TTest *all[] = {
        no_visible_key_gives_zero,
        the_maximum_is_subtracted,
        no_finite_number_stands_in_for_minus_infinity,
        logits_may_overflow_f32_and_f64,
        sums_of_values_may_overflow_f32_and_f64,
        a_sink_may_dwarf_the_keys,
        the_first_tile_may_be_hidden,
        garbage_in_padding_stays_out,
        garbage_in_a_skipped_block_stays_out,
        the_last_block_may_be_partial,
        nan_is_not_turned_into_zero,
        the_denominator_is_wider_than_16_bits,
        softcap_does_not_unhide_keys,
        a_softcap_may_lie_outside_the_range_of_f32,
        causal_alignment_is_as_asked,
        the_window_is_no_key_too_wide,
        lse_is_a_natural_logarithm,
        empty_splits_merge_to_empty,
    };
    for (size_t i = 0; i < COUNT(all); i++)
        add_mode_test(tests, all[i]);
}
