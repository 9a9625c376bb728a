/* The stated error bounds of both softmaxes, with f32 and with bf16 products. */
#include "files.h"

enum { QUERIES = 70, KV_ROWS = 1500, FAR_KEY = 100 };

/* With an identity matrix for V, the output is the weights themselves. */
START_TEST(each_weight_is_within_its_bound)
{
    enum { WIDTH = 64 };
    static const double bounds[2][2] = {{3e-7, 9e-5}, {0x1p-8 + 1e-5, 7.3e-3}}; /* [bf16][fast] */
    for (attn_dtype precision = ATTN_F32; precision <= ATTN_BF16; precision += 2) {
        struct request request =
            request_of(counting(TENSOR(ATTN_BF16, 256, 1)), counting(TENSOR(ATTN_BF16, WIDTH, 1)),
                       filled(TENSOR(ATTN_BF16, WIDTH, WIDTH), 0));
        for (size_t j = 0; j < WIDTH; j++)
            tensor_set(request.v, j * WIDTH + j, 1);
        request.options.scale = 0x1p-13;
        request.options.precision = precision;
        request.options.out_dtype = ATTN_F64;
        struct result result = run_in_mode(_i, request);
        double worst = 0;
        for (size_t i = 0; i < 256; i++)
            for (size_t j = 0; j < WIDTH; j++) {
                const double *row = (double *)result.outputs.output.data + i * WIDTH;
                double exact = exp(-0x1p-13 * (double)(i * (WIDTH - 1 - j)));
                worst = fmax(worst, fabs(row[j] / row[WIDTH - 1] / exact - 1));
            }
        ck_assert_double_le(worst, bounds[result.metrics.precision == ATTN_BF16][_i % 2] + 0x1p-23);
    }
}
END_TEST

/* The last 64 keys have logit 0 and value 0; all others have this logit, and value 1. */
static struct request far_keys_at(attn_dtype dtype, double logit)
{
    struct request request =
        request_of(filled(TENSOR(dtype, QUERIES, 1), 1), filled(TENSOR(dtype, KV_ROWS, 1), logit),
                   filled(TENSOR(dtype, KV_ROWS, 1), 1));
    for (size_t j = KV_ROWS - 64; j < KV_ROWS; j++) {
        tensor_set(request.k, j, 0);
        tensor_set(request.v, j, 0);
    }
    return request;
}

/* The worst case for dropping: all far keys lie at the bar, and they alone make the output. */
START_TEST(at_most_an_eighth_of_the_weight_is_dropped)
{
    for (int quarters = 12; quarters < 32; quarters++) {
        struct request request = far_keys_at(quarters % 2 ? ATTN_F32 : ATTN_BF16, -quarters / 4.0);
        struct result result = run_in_mode(2 * _i + 1, request);
        ck_assert_double_le(result.metrics.accuracy.max_abs, 1.0 / 8);
        assert_matches_naive(&request, &result, backend_label(_i));
    }
}
END_TEST

START_TEST(only_the_fast_softmax_drops_keys)
{
    struct backend backend = backend_of(_i / 2);
    for (attn_dtype dtype = ATTN_F32; dtype <= ATTN_BF16; dtype += 2) {
        struct work work = {QUERIES, 1, 1, dtype, dtype, .precision = dtype};
        bool drops = _i % 2 && backend_choose(&backend, &work)->drops_keys;
        double far_weight = exp(-20) * (KV_ROWS - 64) / 64;
        double got =
            tensor_get(run_in_mode(_i, far_keys_at(dtype, -20)).outputs.output, QUERIES - 1);
        ck_assert(drops ? got < far_weight / 10 : fabs(got / far_weight - 1) < 0.02);
    }
}
END_TEST

START_TEST(a_sink_token_does_not_raise_the_bar)
{
    struct request request = far_keys_at(ATTN_F32, 0);
    tensor_set(request.k, KV_ROWS - 1, 20);
    ck_assert_double_le(run_in_mode(_i, request).metrics.accuracy.rel_l2, 1e-4);
}
END_TEST

START_TEST(nan_in_a_negligible_key_or_value_still_shows)
{
    for (int victim = 0; victim < 4; victim++) {
        struct request request = far_keys_at(victim / 2 ? ATTN_F32 : ATTN_BF16, -50);
        tensor_set(victim % 2 ? request.k : request.v, FAR_KEY, NAN);
        ck_assert_int_eq(run_in_mode(_i, request).metrics.accuracy.nonfinite, QUERIES);
    }
}
END_TEST

void softmax_tests(TCase *tests)
{
    add_mode_test(tests, each_weight_is_within_its_bound);
    tcase_add_loop_test(tests, at_most_an_eighth_of_the_weight_is_dropped, 0, backend_count());
    add_mode_test(tests, only_the_fast_softmax_drops_keys);
    add_mode_test(tests, a_sink_token_does_not_raise_the_bar);
    add_mode_test(tests, nan_in_a_negligible_key_or_value_still_shows);
}
