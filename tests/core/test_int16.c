/* int16 products: their error on data that is hard for whole numbers, and when they are the
 * default. */
#include "files.h"

enum { QUERIES = 40, KEYS_PER_CALL = 200 };

static bool has_int16(int index)
{
    struct backend backend = backend_of(index);
    struct work work = {64, 64, 64, ATTN_F16, ATTN_F16, .precision = ATTN_I16};
    return backend_choose(&backend, &work)->precision == ATTN_I16;
}

static struct request one_head(attn_dtype dtype, int64_t keys, int64_t width)
{
    struct random random = random_seeded((uint64_t)(keys + width));
    struct request request = normal_request(&random, dtype, 1, QUERIES, keys, width);
    request.options.out_dtype = ATTN_F32;
    return request;
}

/* Against f32 products, which other tests hold against naive attention. */
static double error_of(int backend, struct request request, attn_dtype *ran)
{
    request.options.precision = ATTN_I16;
    struct result result = run_in_mode(2 * backend, request);
    request.options.precision = ATTN_F32;
    *ran = result.metrics.precision;
    return measure(result.outputs.output, run_in_mode(2 * backend, request).outputs.output).rel_l2;
}

/* Each gives a new value for channel `d` of row `j`. */
static double offset(double x, int j, int d)
{
    (void)j;
    return d % 16 == 3 ? x + 200 : x;
}

static double outlier_channel(double x, int j, int d)
{
    (void)j;
    return d == 5 ? 1000 * x : x;
}

static double faint_but_one_channel(double x, int j, int d)
{
    return outlier_channel(x, j, d) / 500;
}

static double outlier_row(double x, int j, int d)
{
    (void)d;
    return j % 50 == 7 ? 1e4 * x : x;
}

static double fivefold(double x, int j, int d)
{
    (void)j, (void)d;
    return 5 * x;
}

static double huge(double x, int j, int d)
{
    return 20 * fivefold(x, j, d);
}

static double tiny(double x, int j, int d)
{
    (void)j, (void)d;
    return 1e-25 * x;
}

/* Sums are then as large as Cauchy-Schwarz allows, and roundings all go one way. */
static double parallel(double x, int j, int d)
{
    (void)x, (void)d;
    return j % 2 ? 0.6 : -0.6;
}

static double constant(double x, int j, int d)
{
    (void)x, (void)j, (void)d;
    return 0.7;
}

/* A key in the middle of each tile takes nearly all weight, and has next to no value. */
static double sink_key(double x, int j, int d)
{
    return d == 0 ? (j % 64 == 30) * 12 : x / 4;
}

static double sink_query(double x, int j, int d)
{
    (void)j;
    return d == 0 ? 6 : x / 4;
}

static double sink_value(double x, int j, int d)
{
    (void)d;
    return j % 64 == 30 ? x / 1000 : x;
}

static const struct kind {
    double (*change[3])(double x, int j, int d); /* of q, k and v */
    bool stays_int16;
} kinds[] = {
    {{NULL}, true},
    {{NULL, offset, offset}, true},
    {{NULL, NULL, outlier_channel}, true},
    {{NULL, NULL, outlier_row}, true},
    {{faint_but_one_channel, faint_but_one_channel, NULL}, true},
    {{parallel, parallel, parallel}, true},
    {{constant, constant, constant}, true},
    {{sink_query, sink_key, sink_value}, true},
    {{tiny, tiny, NULL}, true},
    {{fivefold, NULL, NULL}, false},
    {{huge, huge, NULL}, false},
    {{NULL, outlier_row, NULL}, false},
    {{outlier_channel, NULL, NULL}, false},
    {{NULL, NULL, tiny}, false},
};

START_TEST(the_error_is_below_a_thousandth_on_any_kind_of_data)
{
    static const int widths[] = {17, 64};
    for (size_t i = 0; has_int16(_i) && i < COUNT(kinds) * COUNT(widths); i++) {
        const struct kind *kind = &kinds[i / COUNT(widths)];
        int width = widths[i % COUNT(widths)];
        struct request request = one_head(ATTN_F32, KEYS_PER_CALL + width % 2, width);
        attn_tensor operands[] = {request.q, request.k, request.v};
        for (int o = 0; o < 3; o++)
            for (size_t at = 0; kind->change[o] && at < tensor_count(operands[o]); at++)
                tensor_set(
                    operands[o], at,
                    kind->change[o](tensor_get(operands[o], at), (int)at / width, (int)at % width));
        attn_dtype ran;
        double error = error_of(_i, request, &ran);
        ck_assert_msg(
            error < (kind->stays_int16 ? 4e-4 : 1e-3) && (ran == ATTN_I16 || !kind->stays_int16),
            "kind %d, width %d: %g in %s", (int)(kind - kinds), width, error, attn_dtype_name(ran));
    }
}
END_TEST

START_TEST(long_rows_and_wide_heads_do_not_add_up_errors)
{
    attn_dtype ran;
    ck_assert_double_lt(error_of(_i, one_head(ATTN_F16, 8191, 16), &ran), 4e-4);
    ck_assert_double_lt(error_of(_i, one_head(ATTN_F16, 70, 576), &ran), 4e-4);
    ck_assert((ran == ATTN_I16) == has_int16(_i));
}
END_TEST

START_TEST(a_hidden_key_changes_no_bit_and_a_nan_spoils_only_what_sees_it)
{
    enum { WIDTH = 32, VICTIM = 100 };
    struct request request = one_head(ATTN_F16, KEYS_PER_CALL, WIDTH);
    request.mask = filled(TENSOR(ATTN_BOOL, 1, KEYS_PER_CALL), 1);
    tensor_set(request.mask, VICTIM, 0);
    attn_tensor clean = run_in_mode(_i, request).outputs.output;
    for (int i = 0; i < 4; i++) {
        tensor_set(i % 2 ? request.k : request.v, VICTIM * WIDTH + 3, i < 2 ? 60000 : NAN);
        ck_assert(same_bits(run_in_mode(_i, request).outputs.output, clean));
    }
    for (int i = 0; i < 3; i++) {
        request = one_head(ATTN_F16, KEYS_PER_CALL, WIDTH);
        tensor_set((attn_tensor[]){request.q, request.k, request.v}[i], i ? VICTIM * WIDTH + 3 : 3,
                   NAN);
        ck_assert_int_eq(run_in_mode(_i, request).metrics.accuracy.nonfinite,
                         ((int64_t[]){WIDTH, QUERIES * WIDTH, QUERIES})[i]);
    }
}
END_TEST

START_TEST(it_is_the_default_for_f16_and_never_for_f32)
{
    struct request request = one_head(ATTN_F16, KEYS_PER_CALL, 32);
    ck_assert((run_in_mode(2 * _i, request).metrics.precision == ATTN_I16) == has_int16(_i));
    request.v = one_head(ATTN_F32, KEYS_PER_CALL, 32).v;
    ck_assert_int_eq(run_in_mode(2 * _i, request).metrics.precision, ATTN_F32);
    request = one_head(ATTN_F16, KEYS_PER_CALL, 32);
    request.options.max_rel_l2 = 1e-5;
    struct metrics metrics = run_in_mode(2 * _i, request).metrics;
    ck_assert(metrics.accuracy.budget_met && metrics.precision == ATTN_F32);
}
END_TEST

void int16_tests(TCase *tests)
{
    tcase_add_loop_test(tests, the_error_is_below_a_thousandth_on_any_kind_of_data, 0,
                        backend_count());
    tcase_add_loop_test(tests, long_rows_and_wide_heads_do_not_add_up_errors, 0, backend_count());
    add_mode_test(tests, a_hidden_key_changes_no_bit_and_a_nan_spoils_only_what_sees_it);
    tcase_add_loop_test(tests, it_is_the_default_for_f16_and_never_for_f32, 0, backend_count());
}
